"""`vllm serve` as most users run it: with FlashAttention 3, decode graphs and offloading."""

import json
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

from kvscrub.commands.check.answers import distance
from tests.engines import mixed_pool, nans, scenarios
from tests.engines.processes import FORKED, SPAWNED
from tests.engines.releases import FULL_GRAPHS, needs_0_35
from tests.engines.server import serving
from tests.public_keys import EMPTY_AUDIT

PROMPTS = [scenarios.random_prompt(seed, 100) for seed in range(5)]
BAD_PROMPT = [*PROMPTS[0][:40], nans.BAD_TOKEN, 11]
TOKENS, TOLERANCE = 16, 0.02
SALT = "a tenant"
SETTINGS = nans.RECOVER | {
    "KVSCRUB_STRICT": "on",
    "KVSCRUB_ADMIN_KEY": "key of admins",
    "VLLM_PLUGINS": "kvscrub,kvscrub_routes,kvscrub_interpreter",
}


def ask(server, prompt):
    """Each greedy token with its log-probability, or None if the request failed."""
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0) as client:
        extra = {"ignore_eos": True, "return_token_ids": True, "cache_salt": SALT}
        try:
            (choice,) = client.completions.create(
                model="",
                prompt=prompt,
                temperature=0,
                max_tokens=TOKENS,
                logprobs=0,
                logit_bias={nans.BAD_TOKEN: -100},
                extra_body=extra,
            ).choices
        except openai.InternalServerError:
            return None
    return tuple(zip(choice.token_ids, choice.logprobs.token_logprobs, strict=True))


def metric(server, name, **labels):
    families = text_string_to_metric_families(server.call("GET", "/metrics")[1])
    samples = (sample for family in families for sample in family.samples)
    return sum(s.value for s in samples if s.name == name and labels.items() <= s.labels.items())


def answer_from_another_prompts_bytes(server):
    """The host pool must have every prompt. The second one gets the blocks of the third."""
    server.wait_until(lambda: server.json("POST", "/reset_prefix_cache")["success"])
    server.json("POST", "/collective_rpc", {"method": "mix_up_host_blocks"})
    ask(server, PROMPTS[2])
    return ask(server, PROMPTS[1])


def check_server(model, options, environment, scratch):
    """Returns the log and the status of a server with kvscrub, which must answer as stock does."""
    options |= {"skip_tokenizer_init": False, "max_model_len": 128, "block_size": 16}
    options |= {"kv_offloading_size": 0.05, "worker_extension_cls": mixed_pool.NAME}
    environment = environment | {"VLLM_SERVER_DEV_MODE": "1"}
    roomy, stock = {"num_gpu_blocks_override": 64}, {"KVSCRUB_MODE": "off"}
    with serving(model, options | roomy, environment | stock, scratch) as server:
        right = [ask(server, prompt) for prompt in PROMPTS]
        wrong = answer_from_another_prompts_bytes(server)
        # Two different tokens can be about equally likely.
        assert distance(wrong, right[1]) > TOLERANCE or wrong[0][0] != right[1][0][0]

    # Two prompts fit and their answers do not, so requests are preempted and reuse all blocks.
    small = {"num_gpu_blocks_override": 16}
    with serving(model, options | small, environment | SETTINGS, scratch) as server:
        # The first round stores the prompts, and the others load them.
        for failing in ([], [], [BAD_PROMPT]):
            with ThreadPoolExecutor(len(PROMPTS) + 1) as clients:
                answers = list(clients.map(lambda one: ask(server, one), [*failing, *PROMPTS]))
            assert answers[: len(failing)] == [None] * len(failing)
            for answer, of_stock in zip(answers[len(failing) :], right, strict=True):
                assert len(answer) == TOKENS
                assert distance(answer, of_stock) < TOLERANCE
        # The second round hits 96 tokens of each prompt, and the pool can hold 15 blocks of those.
        loaded = metric(server, "vllm:external_prefix_cache_hits_total")
        assert loaded >= 96 * len(PROMPTS) - 15 * 16
        assert "kvscrub: corrupt block" not in server.log

        assert distance(answer_from_another_prompts_bytes(server), right[1]) < TOLERANCE
        (line,) = [one for one in server.log.splitlines() if "kvscrub: corrupt block" in one]
        assert "OffloadingConnector" in line
        assert "mix-up" in line
        server.wait_until(lambda: metric(server, "kvscrub_corrupt_blocks_total", when="load"))
        assert metric(server, "kvscrub_corrupt_blocks_total") == 6
        assert metric(server, "kvscrub_blocks_verified_total", when="load") > 6
        assert metric(server, "kvscrub_unverified_loads_total") == 0

        assert server.json("POST", "/v1/kvscrub/forget", {"cache_salt": SALT})["blocks"]
        assert server.json("GET", "/v1/kvscrub/audit")["cached_blocks"] == 0
        assert server.json("POST", "/v1/kvscrub/audit", {"cache_salt": SALT}) == EMPTY_AUDIT
        assert server.run_status_command() == (0, "routes")
        (status,) = server.json("GET", "/v1/kvscrub/status")["workers"]
        assert status["details"]["connector"] == "OffloadingConnector"
        assert status["cleared_by_cause"]["allocate"]["blocks"] > 3 * 16
        assert status["nan_requests"]["failed"] == 1
        return server.log, status


@needs_0_35
@pytest.mark.cuda
def test_on_a_gpu(gpu_host, engine_environment, tmp_path):
    model = gpu_host.run(nans.with_bad_token, gpu_host.model("wide_dense"))
    options = {
        "dtype": "float16",
        "max_num_seqs": 8,
        "gpu_memory_utilization": 0.1,
        "kv_cache_memory_bytes": 64 << 20,
        "compilation_config": json.dumps(FULL_GRAPHS["compilation_config"]),
    }
    log, status = check_server(model, options, engine_environment | SPAWNED, tmp_path)
    assert "Using FlashAttention version 3" in log
    assert "Graph capturing finished" in log
    assert (status["backend"], status["untested"]) == ("cuda", [])


@needs_0_35
@pytest.mark.long
def test_on_the_cpu_with_stand_ins_for_the_copies(cpu_host, cpu_environment, tmp_path):
    model = cpu_host.run(nans.with_bad_token, cpu_host.model("dense"))
    options = cpu_host.engine_defaults | {"worker_cls": "tests.examples.workers.ServerWorker"}
    environment = cpu_environment | FORKED | {"TORCHDYNAMO_DISABLE": "1"}
    check_server(model, options, environment, tmp_path)
