"""A client gets an error if its blocks are corrupt, also when a stop string ends its request."""

import asyncio
import itertools
import time

import pytest

import kvscrub
from kvscrub.plugin.messages.checksums import CORRUPTION_ERROR
from tests.engines import nans, scenarios
from tests.engines.api import client_of
from tests.engines.processes import FORKED
from tests.engines.releases import RUNNERS, selecting
from tests.plugin.frontend.test_errors_in_routes import Routes, ending_of

# Only the check at a request's end can find the damage.
ONLY_AT_ENDS = {
    "KVSCRUB_BACKEND": "torch",
    "KVSCRUB_VERIFY": "on",
    "KVSCRUB_SCRUB_PERIOD": "off",
    "KVSCRUB_ON_NAN": "off",
    # The V2 runner of 0.26 cannot sample at random under Triton's interpreter.
    **selecting(RUNNERS[0]),
}
OPTIONS = {"skip_tokenizer_init": False, "worker_extension_cls": f"{__name__}.Scribbler"}
LETTER, STOP = 9, "a a a a"
# The damage reaches every block, but only a full one has a checksum.
FILLS_A_BLOCK, SHORT = {"prompt_token_ids": [6] * 17}, {"prompt_token_ids": [7]}
FAILED, STOPPED = ("error", CORRUPTION_ERROR), ("stop", STOP)


class Scribbler:
    def damage_cache_in_step(self, number):
        steps, cache = itertools.count(1), self.model_runner.kv_caches[0]

        def damage(layer, tokens):
            if next(steps) == number:
                cache.mul_(0.5)

        self.model_runner.get_model().model.embed_tokens.register_forward_pre_hook(damage)


def until_stop(n=1, **options):
    temperature = 1 if n > 1 else 0
    return scenarios.greedy(
        200,
        n=n,
        temperature=temperature,
        allowed_token_ids=[LETTER],
        stop=STOP,
        detokenize=True,
        **options,
    )


def endings_in(outputs):
    completions = [one for output in outputs for one in output.outputs if one.finish_reason]
    return [(one.finish_reason, one.stop_reason) for one in completions]


def stop_in_an_llm(model, options):
    with scenarios.engine(nans.with_bad_token(model), options | OPTIONS) as llm:
        engine = llm.llm_engine
        llm.collective_rpc("damage_cache_in_step", args=(3,))
        outputs = llm.generate(
            [FILLS_A_BLOCK, SHORT], [until_stop(2), until_stop()], use_tqdm=False
        )

        engine.add_request("stops", FILLS_A_BLOCK, until_stop())
        engine.add_request("is aborted", SHORT, scenarios.greedy(200))
        while len(engine.output_processor.request_states) > 1:
            outputs += engine.step()
        engine.abort_request(["is aborted"])
        while engine.has_unfinished_requests():
            outputs += engine.step()
        # This is refused if the engine still runs a request.
        kvscrub.reset(llm)
        return endings_in(outputs)


@pytest.mark.parametrize("processes", [{}, pytest.param(FORKED, marks=pytest.mark.slow)])
def test_a_stop_string_in_an_llm(cpu_host, processes):
    arguments = cpu_host.model("dense"), cpu_host.engine_defaults
    endings = cpu_host.run(stop_in_an_llm, *arguments, environment=ONLY_AT_ENDS | processes)
    assert endings == [FAILED, FAILED, STOPPED, STOPPED]


def end_in_an_async_llm(model, options):
    from vllm.sampling_params import RequestOutputKind

    async def stream(llm, name, prompt, n):
        sampling = until_stop(n, output_kind=RequestOutputKind.DELTA)
        outputs = [output async for output in llm.generate(prompt, sampling, name)]
        assert outputs[-1].finished
        return endings_in(outputs)

    async def run():
        with scenarios.async_engine(nans.with_bad_token(model), options | OPTIONS) as llm:
            await llm.collective_rpc("damage_cache_in_step", args=(3,))
            endings = await asyncio.gather(
                stream(llm, "long", FILLS_A_BLOCK, 2), stream(llm, "short", SHORT, 2)
            )
            await kvscrub.reset_async(llm)
            async with client_of(llm) as client:
                await llm.collective_rpc("damage_cache_in_step", args=(2,))
                return *endings, await ending_of(Routes(llm, client).anthropic("a" * 17))

    return asyncio.run(run())


def test_a_stop_string_in_an_async_llm_and_an_error_in_a_route(cpu_host):
    arguments = cpu_host.model("dense"), cpu_host.engine_defaults
    endings = cpu_host.run(end_in_an_async_llm, *arguments, environment=ONLY_AT_ENDS | FORKED)
    assert endings == ([FAILED] * 2, [STOPPED] * 2, CORRUPTION_ERROR)


def test_vllm_allows_no_stop_string_in_streamed_input():
    """A turn that ended at one would be reported before its blocks were checked."""
    from vllm.v1.engine.async_llm import AsyncLLM

    with pytest.raises(Exception, match="with stop strings"):
        AsyncLLM._validate_streaming_input_sampling_params(until_stop())


def stop_after_the_engine_has_failed_the_request(model, options):
    with scenarios.engine(nans.with_bad_token(model), options | OPTIONS) as llm:
        llm.collective_rpc("damage_cache_in_step", args=(3,))
        llm.enqueue([FILLS_A_BLOCK], until_stop())
        while not kvscrub.status(llm)[0]["corrupt_blocks"]["finish"]:
            time.sleep(0.05)
        return endings_in(llm.wait_for_completion(use_tqdm=False))


@pytest.mark.slow
def test_a_stop_string_that_the_front_end_finds_late(cpu_host):
    arguments = cpu_host.model("dense"), cpu_host.engine_defaults
    run = stop_after_the_engine_has_failed_the_request
    assert cpu_host.run(run, *arguments, environment=ONLY_AT_ENDS | FORKED) == [FAILED]
