"""Lines as people paste them after `kvscrub check`."""

import shlex

import pytest

from kvscrub.adapters.errors import InvalidValueError
from kvscrub.commands.serve_line import as_engine_flags

FLAGS = ["org/name", "-tp", "2", "--dtype", "half"]


@pytest.mark.parametrize("is_quoted", [False, True])
@pytest.mark.parametrize(
    "line",
    [
        "exec vllm serve org/name -tp 2 --dtype half",
        "$ uv run vllm serve org/name -tp 2 --dtype half",
        "exec uv run --no-sync -- .venv/bin/vllm serve org/name -tp 2 --dtype half",
        "python3 -u -m vllm.entrypoints.openai.api_server --model org/name -tp 2 --dtype half",
        "vllm serve org/name \\\r\n  -tp 2 \\\r\n  --dtype half\r\n",
        "vllm serve org/name \\ \n  -tp 2 \\\t\n  --dtype half",
        "vllm serve \\ org/name \\   -tp 2 \\ --dtype half",
        "vllm serve org/name \\\\ -tp 2\\\\ --dtype half",
        "nohup vllm serve org/name\\ -tp 2\\  --dtype half",
        "org/name -tp 2 --dtype half",
    ],
)
def test_a_pasted_line(line, is_quoted):
    assert as_engine_flags([line] if is_quoted else shlex.split(line)) == FLAGS


def test_a_whole_script_in_quotes():
    script = "#!/bin/sh\r\n# It's ours.\r\nexec vllm serve org/name -tp 2 \\\r\n --dtype half \\"
    assert as_engine_flags([script]) == FLAGS


def test_values_and_paths_keep_their_spaces(tmp_path):
    (model := tmp_path / "my model").mkdir()
    words = [str(model), "-cc", '{"a": "b\\\\c | $d"}', "--revision", ""]
    assert as_engine_flags(words) == words
    assert as_engine_flags(['-cc={"mode": 0}']) == ['-cc={"mode": 0}']


def test_a_config_file_is_given_to_vllm_as_two_words(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (config := tmp_path / "serve.yaml").touch()
    flags = as_engine_flags(["vllm", "serve", "-tp", "2", "--config=~/serve.yaml\r"])
    assert flags == ["--config", str(config), "-tp", "2"]


@pytest.mark.parametrize("is_quoted", [False, True])
@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("docker run --gpus all -e HF_TOKEN=s3cret vllm/vllm-openai --model a/b", "'docker'"),
        ("sudo docker run vllm/vllm-openai", "'sudo'"),
        ("srun --gpus 1 vllm serve org/name", "'srun'"),
        ("bash -c 'vllm serve org/name'", "'bash'"),
        ("uv run --with lmcache vllm serve org/name", "'--with'"),
        ("exec ./serve.sh", "'./serve.sh'"),
        ("vllm bench serve org/name", "'bench'"),
        ("python3 -m sglang.launch_server --model org/name", "'sglang.launch_server'"),
        ("vllm serve gpt2 port 80", "'port'"),
        ("org/name port 80", "'port'"),
        ("vllm serve org/name -tp 2 2>&1 | tee log", "'2>&1'"),
        ("vllm serve org/name &", "'&'"),
        ("vllm serve ${MODEL}", "'${MODEL}'"),
        ("exec env HF_TOKEN=s3cret vllm serve org/name", "set HF_TOKEN before"),
        ("vllm serve --config=missing.yaml", "there is none at 'missing.yaml'"),
        ("vllm serve --config a.yaml --config=b.yaml", "not a.yaml and b.yaml"),
    ],
)
def test_the_word_that_is_not_understood_is_named(line, cause, is_quoted):
    with pytest.raises(InvalidValueError) as error:
        as_engine_flags([line] if is_quoted else shlex.split(line))
    assert cause in str(error.value)
    assert "s3cret" not in str(error.value)
