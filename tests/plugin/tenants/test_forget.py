"""After a forget, a tenant has no hit and no byte in the cache, and the others have all theirs."""

import hashlib
import json
import re
from contextlib import contextmanager
from datetime import datetime
from enum import Enum
from uuid import UUID

import pytest

import kvscrub
from kvscrub.plugin.engine.forget import _Call
from kvscrub.plugin.engine.startup import SCRUBBER
from kvscrub.plugin.messages.forget import tenant_of
from tests.engines import scenarios
from tests.engines.driver import driving
from tests.engines.offloading import (
    OFFLOADING,
    THIRD_PARTY,
    connector_config,
    offload_to_host_memory,
)
from tests.engines.processes import FORKED
from tests.engines.releases import (
    ALIGNED_STATE,
    FULL_GRAPHS,
    RELEASE,
    RUNNERS,
    needs_0_35,
    needs_0_36,
    selecting,
    skip_unless_served,
)
from tests.public_keys import EMPTY_AUDIT, RECEIPT, assert_has_keys

LEAVES, STAYS = "salt of the one that leaves", "salt of the one that stays"
PROMPT = scenarios.random_prompt(1, 40)
BRANCH = [*PROMPT[:37], 5, 6]
TORCH = {"KVSCRUB_BACKEND": "torch"}


def events_in(log):
    return [json.loads(line) for line in re.findall(r"kvscrub event: (.*)", log)]


def forget_one_of_two_tenants(model, options):
    with driving(model, options) as engine:
        # vLLM's warm-up can leave bytes of its own.
        kvscrub.reset(engine.llm)
        answer, _ = engine.ask(PROMPT, salt=STAYS)
        _, hit = engine.ask(BRANCH, salt=STAYS)
        first = len(engine.checker.report.handed_out)
        for prompt in (PROMPT, BRANCH):
            engine.ask(prompt, salt=LEAVES)
        received = set(engine.checker.report.handed_out[first:])
        others = engine.dirty - received

        before = kvscrub.audit(engine.llm, cache_salt=LEAVES)
        free = {block for found in before["free_with_data"] for block in found["blocks"]}
        assert free == received & engine.dirty - engine.cached != set()
        assert before["cached_blocks"] == len(received & engine.cached) > 0
        assert engine.status["cached_blocks"] == len(engine.cached) > before["cached_blocks"]
        assert engine.status["oldest_cached_seconds"] > before["oldest_cached_seconds"] > 0

        receipt = kvscrub.forget(engine.llm, LEAVES)
        assert engine.dirty == others
        assert not received & engine.cached
        assert receipt["blocks"] == len(received) == engine.cleared("forget")
        assert receipt["bytes"] == len(received) * engine.status["bytes_per_block"]
        assert kvscrub.audit(engine.llm, cache_salt=LEAVES) == EMPTY_AUDIT
        for salt in (LEAVES, "never used", f" {STAYS}", "\ud800"):
            again = kvscrub.forget(engine.llm, salt)
            assert (again["blocks"], again["bytes"], again["not_reached"]) == (0, 0, [])

        assert engine.ask(BRANCH, salt=STAYS)[1] >= hit > 0
        assert engine.ask(PROMPT, salt=LEAVES) == (answer, 0)
        assert (engine.checker.report.stale, engine.checker.report.damaged) == (set(), set())
        return receipt, answer


@pytest.mark.hooks
@pytest.mark.parametrize("runner", RUNNERS)
@pytest.mark.parametrize("name", ["mamba2_hybrid", "dense"])
def test_a_forget_erases_one_tenant_and_says_so(host, name, runner):
    skip_unless_served(name, runner)
    options = host.engine_defaults | {"enable_prefix_caching": True, "num_gpu_blocks_override": 48}
    if name == "dense":
        drafter = {"method": "eagle", "model": host.model("eagle"), "num_speculative_tokens": 2}
        options["speculative_config"] = drafter
    else:
        options |= ALIGNED_STATE | ({"prefix_match_unit": 8} if RELEASE >= (0, 26) else {})
        options |= {"async_scheduling": True} | (FULL_GRAPHS if host.has_gpu else {})
    environment = selecting(runner) | ({} if host.has_gpu else TORCH)
    receipt, answer = host.run(
        forget_one_of_two_tenants, host.model(name), options, environment=environment
    )
    (reset, forgot, *others), log = events_in(host.last_log), host.last_log
    assert [answer] == host.transformers_answers(name, [PROMPT])

    assert_has_keys(receipt, RECEIPT)
    assert hashlib.sha256(LEAVES.encode()).hexdigest()[:8] == receipt["salt_digest"]
    assert not datetime.fromisoformat(receipt["finished_at"]).utcoffset()
    assert (reset["event"], reset["outcome"], len(others)) == ("reset", "done", 4)
    assert (
        forgot
        == {"event": "forget", "outcome": "done", "abort": False, "caller_reason": None} | receipt
    )
    assert "the one that" not in log


def refuse(engine, *args, match, **kwargs):
    before = engine.bytes, engine.cached, set(engine.scheduler.requests)
    with pytest.raises(kvscrub.KVScrubError, match=match) as refusal:
        kvscrub.forget(engine.llm, *args, **kwargs)
    assert "the one that" not in str(refusal.value)
    assert (engine.bytes, engine.cached, set(engine.scheduler.requests)) == before


def start_a_call(engine, abort):
    """As a busy loop does, which takes requests while the call waits for a step."""
    assert engine.core.batch_queue
    return SCRUBBER.get(engine.core).forgetter.start(
        _Call(tenant_of(LEAVES), abort, num_requests=0)
    )


def forget_while_requests_run(model, options):
    with driving(model, options) as engine:
        engine.start("stays", PROMPT[:20], 30, salt=STAYS)
        engine.start("runs", PROMPT[:20], 30, salt=LEAVES)
        engine.add("waits", PROMPT[:20], salt=LEAVES)
        refuse(engine, LEAVES, match="2 requests with that salt are unfinished")
        refuse(engine, "", match="must not be empty")
        refuse(engine, None, match="must be a string, .* not NoneType")
        refuse(engine, [LEAVES], match="must be a string, .* not list")
        refuse(engine, STAYS, abort=LEAVES, match="abort must be True or False, not str")

        blocks = set(engine.blocks_of("runs", engine.layer_named("attn")))
        assert kvscrub.forget(engine.llm, LEAVES, abort=True)["aborted_requests"] == 2
        assert not blocks & engine.dirty - engine.held

        answer = start_a_call(engine, abort=False)
        engine.add("arrives", PROMPT[:20], 1, salt=LEAVES)
        engine.step_until(answer.done)
        assert "1 request with that salt is unfinished" in answer.result()
        answer = start_a_call(engine, abort=True)
        engine.add("arrives later", PROMPT[:20], salt=LEAVES)
        engine.step_until(answer.done)
        assert answer.result()["aborted_requests"] == 1
        assert kvscrub.audit(engine.llm, cache_salt=LEAVES) == EMPTY_AUDIT

        engine.abort("arrives later")
        engine.finish()
        return engine.tokens("stays")


@pytest.mark.hooks
def test_unfinished_requests_refuse_a_forget_or_are_aborted(host):
    options = host.engine_defaults | {"async_scheduling": True}
    tokens = host.run(forget_while_requests_run, host.model("dense"), options)
    outcomes = [event["outcome"] for event in events_in(host.last_log)]
    assert outcomes == ["refused", "done"]
    assert [tokens] == host.transformers_answers("dense", [PROMPT[:20]], 30)


class Customer(str, Enum):
    FIRST = "first customer"


# What a request has, and another way to name it.
SALTS_OF_OTHER_TYPES = [
    (b"bytes", "bytes"),
    ("t\u00e9xt", "t\u00e9xt".encode()),
    (b"\xff\x00", bytearray(b"\xff\x00")),
    (7, "7"),
    (UUID(int=7), str(UUID(int=7))),
    (Customer.FIRST, "first customer"),
]


def forget_salts_of_other_types(model, options, pairs):
    with scenarios.engine(model, options) as llm:
        for salt, synonym in pairs:
            for name in (salt, synonym):
                scenarios.generate(llm, [PROMPT[:16]], salt)
                assert kvscrub.audit(llm, cache_salt=name)["cached_blocks"] == 1, salt
                assert kvscrub.forget(llm, name)["blocks"] == 2, salt
                assert kvscrub.audit(llm)["cached_blocks"] == 0, salt


@pytest.mark.parametrize(
    ("environment", "pairs"),
    # vLLM cannot send the others to an engine in another process.
    [
        ({}, SALTS_OF_OTHER_TYPES),
        pytest.param(FORKED, SALTS_OF_OTHER_TYPES[-2:], marks=pytest.mark.slow),
    ],
    ids=["in process", "in its own process"],
)
def test_a_salt_that_is_not_a_string_is_forgotten_by_either_name(cpu_host, environment, pairs):
    arguments = cpu_host.model("dense"), cpu_host.engine_defaults, pairs
    cpu_host.run(forget_salts_of_other_types, *arguments, environment=environment | TORCH)


def forget_beside_a_store(model, options):
    with pytest.MonkeyPatch.context() as patches:
        offload_to_host_memory(patches)
        # As with a plugin's manager, from which kvscrub cannot delete.
        patches.setattr("kvscrub.plugin.compat.connectors.has_offloading_pool", lambda one: False)
        with driving(model, options, watched=False) as engine:
            answer, _ = engine.ask(PROMPT, salt=LEAVES)
            receipt = kvscrub.forget(engine.llm, LEAVES)
            assert not engine.dirty
            # What the receipt warns of. A store that had read zeros would change the answer.
            assert engine.ask(PROMPT, salt=LEAVES) == (answer, 32)
            return receipt["not_reached"]


def test_the_receipt_names_a_connectors_store(cpu_host):
    options = cpu_host.engine_defaults | {"kv_transfer_config": connector_config(OFFLOADING)}
    not_reached = cpu_host.run(forget_beside_a_store, cpu_host.model("dense"), options)
    assert not_reached == ["the store of the KV connector OffloadingConnector"]


def be_refused(model, options, match):
    from tests.engines.third_party import NeverFlushes, Shared

    with pytest.MonkeyPatch.context() as patches:
        patches.setattr(NeverFlushes, "shared", Shared(offload_to_host_memory(patches)), False)
        with driving(model, options, watched=False) as engine:
            engine.ask(PROMPT[:17], 1, salt=LEAVES)
            refuse(engine, LEAVES, match=match)


@pytest.mark.parametrize(
    ("connector", "mode", "match"),
    [
        (connector_config("LoadsInStep", THIRD_PARTY), "allocate", "LoadsInStep may still be stor"),
        (connector_config("DecodeBenchConnector"), "allocate", "kvscrub is disabled for this"),
        (None, "off", "KVSCRUB_MODE"),
    ],
)
def test_a_forget_that_could_not_be_complete_is_refused(cpu_host, connector, mode, match):
    options = cpu_host.engine_defaults | {"kv_transfer_config": connector}
    cpu_host.run(
        be_refused, cpu_host.model("dense"), options, match, environment={"KVSCRUB_MODE": mode}
    )


def forget_a_rewritten_salt(model, options):
    from vllm.v1.core.sched.prefix_lm_scheduler import prefix_lm_salt

    with driving(model, options) as engine:
        # The scheduler rewrites the first. vLLM's decisions API sends the second for that salt.
        for salt in (LEAVES, prefix_lm_salt(PROMPT[:4], LEAVES)):
            engine.add("0", PROMPT[:17], 1, salt=salt, extra_args={"prefix_lm_len": 4})
            (request,) = engine.scheduler.requests.values()
            assert request.cache_salt != LEAVES
            engine.finish()
            kvscrub.forget(engine.llm, LEAVES)
            assert engine.dirty == engine.cached == set()


@needs_0_35
def test_the_salt_is_the_callers_even_if_a_prefix_lm_request_rewrites_it(cpu_host):
    scheduler = "vllm.v1.core.sched.prefix_lm_scheduler.PrefixLMScheduler"
    options = cpu_host.engine_defaults | {"scheduler_cls": scheduler}
    cpu_host.run(forget_a_rewritten_salt, cpu_host.model("dense"), options)


@contextmanager
def without_compiled_experts():
    """Only a mixture of experts has auxiliary outputs, and its kernels need an accelerator."""
    from vllm.model_executor.layers.fused_moe import UnquantizedFusedMoEMethod
    from vllm.model_executor.layers.fused_moe.router import fused_topk_router

    def route(gating_output, topk, **others):
        return *gating_output.softmax(-1).topk(topk), None

    with pytest.MonkeyPatch.context() as patches:
        patches.setattr(fused_topk_router, "fused_topk", route)
        patches.setattr(UnquantizedFusedMoEMethod, "is_monolithic", False)
        patches.setattr(UnquantizedFusedMoEMethod, "apply", lambda method, layer, x, **routing: x)
        yield


def forget_with_auxiliary_outputs(model, options):
    with without_compiled_experts(), driving(model, options) as engine:
        kvscrub.reset(engine.llm)
        engine.ask(PROMPT, 1, salt=STAYS)
        engine.ask(PROMPT, 1)
        others = engine.dirty
        engine.ask(PROMPT, 1, salt=LEAVES)
        receipt = kvscrub.forget(engine.llm, LEAVES)
        assert engine.dirty <= others
        engine.ask(PROMPT, 1, salt=7)
        assert kvscrub.forget(engine.llm, 7)["blocks"] == receipt["blocks"]
        hits = [engine.ask(PROMPT, 1, salt=salt)[1] for salt in (LEAVES, STAYS, None)]
        return receipt, hits


@needs_0_36
def test_the_salt_is_the_callers_even_if_auxiliary_outputs_rewrite_it(cpu_host):
    auxiliary = {
        "enable_return_routed_experts": True,
        "object_key_prefix": "run-1",
        "object_store": "kvscrub.commands.check.object_store.PrivateObjectStore",
    }
    options = cpu_host.engine_defaults | {"aux_output_config": auxiliary}
    arguments = cpu_host.model("mixture_of_experts"), options
    receipt, hits = cpu_host.run(forget_with_auxiliary_outputs, *arguments)
    assert (receipt["blocks"], hits) == (3, [0, 32, 32])
    assert receipt["not_reached"] == ["the store of auxiliary outputs, such as routed experts"]
