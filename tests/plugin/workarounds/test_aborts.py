"""A reset that aborts ends every kind of request for its caller, and leaves nothing behind."""

import asyncio

import pytest

import kvscrub
from tests.engines import scenarios
from tests.engines.nans import RECOVER
from tests.engines.processes import FORKED

pytestmark = pytest.mark.hooks

PROMPT = {"prompt_token_ids": scenarios.random_prompt(1, 3)}
PATIENCE_SECONDS = 20


class Session:
    """A request with streamed input, whose inputs the test sends one by one."""

    def __init__(self, llm, tokens):
        from vllm.sampling_params import RequestOutputKind

        self._inputs = asyncio.Queue()
        sampling = scenarios.greedy(tokens, output_kind=RequestOutputKind.DELTA)
        self._outputs = llm.generate(self._stream(), sampling, "session")
        self.first_output = asyncio.ensure_future(anext(self._outputs))

    async def _stream(self):
        from vllm.engine.protocol import StreamingInput

        while prompt := await self._inputs.get():
            yield StreamingInput(prompt=dict(prompt))
            self._inputs.task_done()
        self._inputs.task_done()

    def offer(self, prompt):
        self._inputs.put_nowait(prompt)

    async def send(self, prompt):
        """Return when vLLM has taken it. None ends the input."""
        self.offer(prompt)
        await self._inputs.join()

    async def finish_reason(self):
        outputs = [await self.first_output, *[output async for output in self._outputs]]
        return outputs[-1].outputs[0].finish_reason, outputs[-1].finished


# Whether its first input has been run, the length of each answer, and what it is sent next.
STATES = {
    "not yet scheduled": (False, 1, []),
    "between two inputs": (True, 1, []),
    "waiting for its turn": (True, 1, [PROMPT]),
    "running": (True, 50, []),
    "running with more input queued": (True, 50, [PROMPT]),
    "running with its last input queued": (True, 50, [PROMPT, None]),
    "running its last input": (True, 50, [None]),
}


async def abort_a_session(llm, has_run, tokens, later_inputs):
    if not has_run:
        await llm.pause_generation(mode="keep", clear_cache=False)
    session = Session(llm, tokens)
    await session.send(PROMPT)
    if has_run:
        await session.first_output
        await llm.pause_generation(mode="keep", clear_cache=False)
    for prompt in later_inputs:
        await session.send(prompt)

    await kvscrub.reset_async(llm, abort=True)
    await llm.resume_generation()
    # A caller that has not yet read the abort goes on sending input.
    session.offer(PROMPT)
    async for _ in llm.generate(PROMPT, scenarios.greedy(1), "another"):
        pass
    reason = await session.finish_reason()
    assert not llm.output_processor.has_unfinished_requests()
    # This is refused if some session is left in the engine.
    await kvscrub.reset_async(llm)
    return reason


async def lose_a_sessions_blocks_in_sleep(llm):
    session = Session(llm, 1)
    await session.send(PROMPT)
    await session.first_output
    await llm.collective_rpc("sleep")
    await llm.collective_rpc("wake_up")
    assert await session.finish_reason() == ("abort", True)


def abort_sessions(model, options):
    async def abort_each():
        with scenarios.async_engine(model, options) as llm:
            await asyncio.wait_for(lose_a_sessions_blocks_in_sleep(llm), PATIENCE_SECONDS)
            return {
                name: await asyncio.wait_for(abort_a_session(llm, *state), PATIENCE_SECONDS)
                for name, state in STATES.items()
            }

    return asyncio.run(abort_each())


def test_a_session_of_streamed_input_ends_as_aborted_in_every_state(cpu_host):
    sleeps = {"worker_cls": "tests.engines.sleeper.SleepingWorker"}
    arguments = cpu_host.model("dense"), cpu_host.engine_defaults | sleeps
    reasons = cpu_host.run(abort_sessions, *arguments, environment=FORKED)
    assert reasons == dict.fromkeys(STATES, ("abort", True))


def abort_a_pooling_request(model, options):
    from vllm import PoolingParams

    async def embed(llm, name):
        outputs = [output async for output in llm.encode(PROMPT, PoolingParams(task="embed"), name)]
        return outputs[-1].outputs.data.numel()

    async def abort_then_embed():
        with scenarios.async_engine(model, options) as llm:
            await llm.pause_generation(mode="keep", clear_cache=False)
            aborted = await llm.add_request("aborted", PROMPT, PoolingParams(task="embed"))
            await kvscrub.reset_async(llm, abort=True)
            await llm.resume_generation()
            with pytest.raises(kvscrub.KVScrubError, match="was aborted"):
                await aborted.get()
            return await embed(llm, "next")

    return asyncio.run(asyncio.wait_for(abort_then_embed(), PATIENCE_SECONDS))


def test_a_pooling_request_ends_with_an_error_and_the_engine_goes_on(cpu_host):
    options = cpu_host.engine_defaults | {"runner": "pooling", "skip_tokenizer_init": False}
    arguments = cpu_host.model("encoder"), options
    assert cpu_host.run(abort_a_pooling_request, *arguments, environment=FORKED | RECOVER) == 64
