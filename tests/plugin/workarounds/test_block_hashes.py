"""Requests whose blocks differ get different hashes, and all others keep vLLM's own."""

import inspect
import runpy

import pytest
import torch

from tests.engines import scenarios
from tests.engines.adapters import LORA, save_adapter
from tests.engines.driver import driving
from tests.engines.releases import RELEASE, RUNNERS, selecting

pytestmark = pytest.mark.hooks

BLOCK = 16
PROMPT = scenarios.random_prompt(1, 2 * BLOCK + 1)
ENVIRONMENT = {"KVSCRUB_BACKEND": "torch"} | selecting(RUNNERS[0])


def hashes_with_and_without_kvscrub(cases):
    """For each case, the hashes after a token has filled the last block."""
    from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange
    from vllm.utils.hashing import sha256
    from vllm.v1.core import kv_cache_utils
    from vllm.v1.request import Request

    scenarios.prepare_vllm()
    kv_cache_utils.init_none_hash(sha256)
    stock = runpy.run_path(inspect.getfile(kv_cache_utils))["get_request_block_hasher"]
    stock.__globals__["NONE_HASH"] = kv_cache_utils.NONE_HASH

    def hashes(get_hasher, images=(), **fields):
        fields["mm_features"] = [
            MultiModalFeatureSpec(None, "image", name, PlaceholderRange(offset, 4))
            for offset, name in images
        ]
        hasher = get_hasher(BLOCK, sha256)
        request = Request(
            "", [0] * (2 * BLOCK - 1), scenarios.greedy(), None, block_hasher=hasher, **fields
        )
        request.append_output_token_ids(7)
        return list(request.block_hashes)

    hashers = kv_cache_utils.get_request_block_hasher, stock
    return [[hashes(hasher, **case) for case in cases] for hasher in hashers]


EMBEDS = {"prompt_embeds": torch.ones(2 * BLOCK - 1, 4)}


def test_other_requests_keep_vllms_hashes(cpu_host):
    cases = [{}, {"cache_salt": "a"}, EMBEDS, {"images": [(0, "a"), (8, "b"), (20, "c")]}]
    ours, stock = cpu_host.run(hashes_with_and_without_kvscrub, cases)
    assert ours == stock


def test_a_hash_says_which_positions_are_embeddings(cpu_host):
    masks = [[i != position for i in range(2 * BLOCK - 1)] for position in (20, 21)]
    cases = [EMBEDS | {"prompt_is_token_ids": mask} for mask in masks]
    (one, other), stock = cpu_host.run(hashes_with_and_without_kvscrub, cases)
    assert (one[0] == other[0], one[1] == other[1]) == (True, False)
    assert stock[0] == stock[1]


def test_a_block_that_an_answer_fills_has_all_its_images_in_its_hash(cpu_host):
    cases = [{"images": [(17, name), (24, "last")]} for name in "ab"]
    ours, stock = cpu_host.run(hashes_with_and_without_kvscrub, cases)
    assert ours[0] != ours[1]
    assert (stock[0] == stock[1]) == (RELEASE < (0, 31))


def hashes_of_a_salt_and_an_adapter(model, options, folder):
    """Only the scheduler is asked, so the adapter needs no files."""
    from vllm.lora.request import LoRARequest
    from vllm.v1.request import Request

    with driving(model, options, watched=False) as engine:

        def first_hash(salt=None, adapter=None):
            request = Request(
                f"request {len(engine.scheduler.requests)}",
                PROMPT,
                scenarios.greedy(),
                None,
                cache_salt=salt,
                lora_request=adapter and LoRARequest(adapter, ord(adapter), folder),
                block_hasher=engine.core.request_block_hasher,
            )
            stock = request.block_hashes[0]
            engine.scheduler.add_request(request)
            return request.block_hashes[0], stock

        for first, second in (({"salt": "a"}, {"adapter": "a"}), ({"adapter": "b"}, {"salt": "b"})):
            (one, stock), (other, _) = first_hash(**first), first_hash(**second)
            assert one == stock != other
            assert (first_hash(**first)[0], first_hash(**second)[0]) == (one, other)


@pytest.mark.skipif(RELEASE >= (0, 31), reason="vLLM tags each key")
@pytest.mark.skipif(RELEASE < (0, 26), reason="this release needs a GPU for adapters")
def test_a_salt_is_not_taken_for_an_adapter_of_that_name(cpu_host, tmp_path):
    options = cpu_host.engine_defaults | {"enable_prefix_caching": True} | LORA
    arguments = cpu_host.model("dense"), options, save_adapter(tmp_path, seed=0)
    cpu_host.run(hashes_of_a_salt_and_an_adapter, *arguments, environment=ENVIRONMENT)


def hashes_of_a_session(model, options):
    from vllm.v1.request import Request

    with driving(model, options, watched=False) as engine:

        def request(tokens, **fields):
            hasher = engine.core.request_block_hasher
            return Request(
                "session", tokens, scenarios.greedy(1), None, block_hasher=hasher, **fields
            )

        # The sampled token fills the block, and the next input takes its place.
        engine.scheduler.add_request(session := request(PROMPT[: BLOCK - 1], resumable=True))
        while not session.block_hashes:
            engine.core.step_fn()
        engine.scheduler.add_request(request(PROMPT[BLOCK - 1 :], resumable=True))
        assert list(session.all_token_ids) == PROMPT
        return list(session.block_hashes), list(request(PROMPT).block_hashes)


def test_streamed_input_is_hashed_as_the_tokens_that_are_computed(cpu_host):
    options = cpu_host.engine_defaults | {"enable_prefix_caching": True}
    arguments = cpu_host.model("dense"), options
    streamed, whole = cpu_host.run(hashes_of_a_session, *arguments, environment=ENVIRONMENT)
    assert streamed == whole
