"""From the words that a user types to the options of an engine."""

import os

import pytest

from kvscrub.check import program
from kvscrub.harness import engine_process
from kvscrub.harness.launcher import as_engine_flags


@pytest.mark.parametrize(
    ("arguments", "flags"),
    [
        ("", ""),
        ("--dtype half", "--dtype half"),
        ("org/name -tp 2", "-tp 2 --model=org/name"),
        ("-tp 2 --model org/name --model-impl vllm", "-tp 2 --model-impl vllm --model=org/name"),
        ("--model=~ -tp 2", f"-tp 2 --model={os.path.expanduser('~')}"),
    ],
)
def test_the_model_is_told_from_the_flags(arguments, flags):
    assert as_engine_flags(arguments.split()) == flags.split()


def chosen_model(flags, scratch):
    job = {"engine_flags": as_engine_flags(flags), "interpreted": True, "scratch": scratch}
    return engine_process.engine_args(job, program.make_tiny_hybrid).model


def test_a_config_file_names_the_model_unless_the_command_does(cpu_host, tmp_path):
    config = tmp_path / "serve.yaml"
    in_file, typed = cpu_host.model("dense"), cpu_host.model("eagle")
    config.write_text(f"model: {in_file}\nmax-model-len: 128\n")
    flags = ["--config", str(config)]
    assert cpu_host.run(chosen_model, flags, str(tmp_path)) == in_file
    assert cpu_host.run(chosen_model, [typed, *flags], str(tmp_path)) == typed
