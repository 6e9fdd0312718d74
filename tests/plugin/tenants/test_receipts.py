"""A receipt says where, by what and why a salt was forgotten, and is logged at any level."""

import logging
import os
import socket
from importlib.metadata import version

import pytest

import kvscrub
from kvscrub.plugin.engine import tenant_data
from kvscrub.plugin.frontend.evidence import logged
from kvscrub.plugin.log import logger
from tests.engines import scenarios
from tests.engines.driver import driving
from tests.plugin.tenants.test_forget import TORCH, events_in

PROMPT = scenarios.random_prompt(1, 17)
REASON = 'ticket 12\n"é" %s'


def forget_with_reasons(model, options):
    with driving(model, options, watched=False) as engine, pytest.MonkeyPatch.context() as patches:
        patches.setattr(tenant_data, "MOST_SALTS", 2)
        # As VLLM_LOGGING_LEVEL does, which vLLM reads only once in a process.
        for one in (logging.getLogger("vllm"), *logging.getLogger("vllm").handlers):
            patches.setattr(one, "level", logging.CRITICAL)

        def seen(salt):
            return kvscrub.forget(engine.llm, salt)["salt_seen"]

        engine.start("running", PROMPT, 4, salt="first")
        with pytest.raises(kvscrub.KVScrubError, match="unfinished"):
            kvscrub.forget(engine.llm, "first", reason=REASON)
        for bad, error in ((12, TypeError), ("x" * 257, ValueError)):
            with pytest.raises(error, match="reason must"):
                kvscrub.forget(engine.llm, "first", reason=bad)
        engine.finish()
        receipt = kvscrub.forget(engine.llm, "first", reason=REASON)

        assert (seen("first"), seen("never")) == (True, False)
        for salt in ("second", "third"):
            engine.ask(PROMPT, 1, salt=salt)
        kvscrub.reset(engine.llm)
        assert [seen(salt) for salt in ("first", "never", "second")] == [None, None, True]
        return receipt, os.getpid()


def test_a_receipt_names_the_server_and_the_reason_and_knows_whom_it_has_seen(cpu_host):
    options = cpu_host.engine_defaults | {"served_model_name": "tiny"}
    receipt, pid = cpu_host.run(
        forget_with_reasons, cpu_host.model("dense"), options, environment=TORCH
    )
    host, (engine,) = socket.gethostname(), receipt["engines"]
    assert (receipt["host"], receipt["model"], receipt["reason"]) == (host, "tiny", REASON)
    assert (receipt["version"], receipt["vllm_version"]) == (version("kvscrub"), version("vllm"))
    assert (engine["engine"], engine["host"], engine["pid"]) == (0, host, pid)
    assert engine["started_at"] < receipt["finished_at"]

    refused, done, *_ = events_in(cpu_host.last_log)
    assert (refused["caller_reason"], "unfinished" in refused["reason"]) == (REASON, True)
    assert receipt.items() <= done.items()


@pytest.mark.parametrize(
    ("levels", "written"),
    [
        (["DEBUG", "INFO", "ERROR"], [1, 1, 0]),
        (["WARNING", "ERROR"], [1, 0]),
    ],
)
def test_a_handler_for_errors_gets_the_line_only_if_no_other_would(
    levels, written, monkeypatch, tmp_path
):
    handlers = [logging.FileHandler(tmp_path / level) for level in levels]
    for handler, level in zip(handlers, levels, strict=True):
        handler.setLevel(level)
    monkeypatch.setattr(logger, "handlers", handlers)
    monkeypatch.setattr(logger, "propagate", False)
    with logged("reset"):
        pass
    for handler in handlers:
        handler.close()
    assert [len(events_in((tmp_path / level).read_text())) for level in levels] == written
