"""How a NaN that cannot be cured reaches its caller, and the engines that refuse the setting."""

import asyncio
import logging

import openai
import pytest

import kvscrub
from kvscrub.plugin.engine.recovery import report
from kvscrub.plugin.messages.nan import NAN_ERROR, Outcome
from tests.engines import nans, scenarios
from tests.engines.host import HostError
from tests.engines.nans import BAD_CHARACTER, BAD_TOKEN, RECOVER
from tests.engines.processes import FORKED
from tests.engines.releases import RELEASE, RUNNERS, selecting
from tests.engines.server import serving

POOLING = {"runner": "pooling", "skip_tokenizer_init": False}
SOUND, BAD = ({"prompt_token_ids": [6, token, 7]} for token in (8, BAD_TOKEN))


def errors_and_embeddings(model, options):
    def read(output):
        try:
            return (
                output.error.message
                if getattr(output, "error", None)
                else output.outputs.data.tolist()
            )
        except kvscrub.KVScrubError as error:
            return str(error)

    with scenarios.engine(nans.with_bad_token(model), options | POOLING) as llm:
        batches = [[SOUND], [BAD, SOUND]]
        outputs = [llm.encode(batch, pooling_task="embed", use_tqdm=False) for batch in batches]
        return [read(output) for batch in outputs for output in batch], kvscrub.status(llm)


@pytest.mark.hooks
@pytest.mark.parametrize("name", ["encoder", pytest.param("dense", marks=pytest.mark.slow)])
def test_a_nan_embedding_is_an_error_for_that_request_alone(cpu_host, name):
    arguments = cpu_host.model(name), cpu_host.engine_defaults
    (clean, bad, sound), (status,) = cpu_host.run(
        errors_and_embeddings, *arguments, environment=RECOVER
    )
    assert (bad, sound) == (NAN_ERROR, pytest.approx(clean, abs=1e-4))
    assert status["nan_requests"]["failed"] == 1


def embed_asynchronously(model, options):
    from vllm import PoolingParams

    async def embed(llm, prompt, name):
        return [out async for out in llm.encode(prompt, PoolingParams(task="embed"), name)][-1]

    async def embed_both():
        with scenarios.async_engine(nans.with_bad_token(model), options | POOLING) as llm:
            bad, sound = await asyncio.gather(
                embed(llm, BAD, "bad"), embed(llm, SOUND, "sound"), return_exceptions=True
            )
            return str(bad.__cause__), bool(sound.outputs.data.isfinite().all())

    return asyncio.run(embed_both())


@pytest.mark.slow
def test_an_async_llm_raises_for_a_nan_embedding(cpu_host):
    arguments = cpu_host.model("encoder"), cpu_host.engine_defaults
    result = cpu_host.run(embed_asynchronously, *arguments, environment=RECOVER | FORKED)
    assert result == (NAN_ERROR, True)


def stream_input_with_a_bad_token(model, options):
    from vllm.engine.protocol import StreamingInput
    from vllm.sampling_params import RequestOutputKind

    async def chunks():
        for prompt in (BAD, SOUND):
            yield StreamingInput(prompt=prompt)

    async def read(llm):
        sampling = scenarios.greedy(1, output_kind=RequestOutputKind.DELTA)
        return [output async for output in llm.generate(chunks(), sampling, "session")]

    async def run():
        with scenarios.async_engine(nans.with_bad_token(model), options) as llm:
            (error,) = await asyncio.gather(asyncio.wait_for(read(llm), 60), return_exceptions=True)
            return str(error.__cause__), llm.output_processor.has_unfinished_requests()

    return asyncio.run(run())


def test_it_ends_a_session_of_streamed_input(cpu_host):
    arguments = cpu_host.model("dense"), cpu_host.engine_defaults
    result = cpu_host.run(stream_input_with_a_bad_token, *arguments, environment=RECOVER | FORKED)
    assert result == (NAN_ERROR, False)


@pytest.mark.long
def test_the_openai_client_raises_streamed_or_not(cpu_host, cpu_environment, tmp_path):
    model = cpu_host.run(nans.with_bad_token, cpu_host.model("dense"))
    plugins = "kvscrub,kvscrub_routes,kvscrub_interpreter"
    environment = cpu_environment | FORKED | RECOVER | {"VLLM_PLUGINS": plugins}
    environment |= {"VLLM_LOG_STATS_INTERVAL": "0.5"}
    options = cpu_host.engine_defaults | {"skip_tokenizer_init": False}
    with serving(model, options, environment, tmp_path) as server:
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)
        text, asked = f"secret{BAD_CHARACTER}", {"model": model, "max_tokens": 2, "temperature": 0}
        for create, prompt in [
            (client.completions.create, {"prompt": text}),
            (client.chat.completions.create, {"messages": [{"role": "user", "content": text}]}),
        ]:
            with pytest.raises(openai.InternalServerError):
                create(**prompt, **asked)
            with pytest.raises(openai.APIError, match="Internal server error"):
                list(create(**prompt, **asked, stream=True))
        assert client.completions.create(prompt="sound", **asked).usage.completion_tokens
        assert (server.log.count("Outcome: failed."), "secret" in server.log) == (4, False)
        if RELEASE >= (0, 26):
            counted = 'kvscrub_nan_requests_total{outcome="failed"} 4.0'
            server.wait_until(lambda: counted in server.call("GET", "/metrics")[1])


def start(model, options):
    with scenarios.engine(model, options):
        pass


def test_an_engine_in_which_kvscrub_is_disabled_refuses_to_start(cpu_host):
    connector = {"kv_connector": "DecodeBenchConnector", "kv_role": "kv_both"}
    options = cpu_host.engine_defaults | {"kv_transfer_config": connector}
    with pytest.raises(HostError):
        cpu_host.run(start, cpu_host.model("dense"), options, environment=RECOVER | FORKED)
    assert "ON_NAN=recover cannot work in this engine: the KV connector Decode" in cpu_host.last_log


@pytest.mark.slow
@pytest.mark.skipif(RELEASE < (0, 29), reason="this release has no such feature")
def test_so_does_one_with_batch_sharded_sampling(cpu_host):
    options = {"tensor_parallel_size": 2, "enable_batch_sharded_sampling": True}
    environment = RECOVER | FORKED | selecting(RUNNERS[-1])
    with pytest.raises(HostError):
        cpu_host.run(
            start,
            cpu_host.model("dense"),
            cpu_host.engine_defaults | options,
            environment=environment,
        )
    assert "ON_NAN=recover cannot work in this engine: with batch-sharded" in cpu_host.last_log


def test_the_log_is_limited_in_rate_and_quotes_the_id(monkeypatch):
    lines, now = [], [0.0]
    logger = logging.Logger("test")
    logger.addFilter(lambda record: lines.append(record.getMessage()))
    monkeypatch.setattr(report, "logger", logger)
    monkeypatch.setattr(report.time, "monotonic", lambda: now[0])
    reporter = report.Reporter()
    for _ in range(report.MOST_LINES + 7):
        reporter.report("a\nb" + "c" * 10_000, "somewhere", Outcome.FAILED)
    assert len(lines) == report.MOST_LINES
    assert ("\n" in lines[0], len(lines[0]) < 300) == (False, True)

    now[0] += report.PER_SECONDS
    reporter.report("d", "somewhere", Outcome.RECOVERED)
    assert lines[-1].endswith("Outcome: recovered. 7 earlier ones were not logged.")
