"""An `ec_producer` and its `ec_consumer`, with a test in the place of vLLM's proxy."""

import shutil
from contextlib import contextmanager, nullcontext
from unittest import mock

import pytest
import torch
from PIL import Image

from tests.engines import qwen_vl, scenarios, vision
from tests.engines.host import Host
from tests.engines.models import INTERPRETED
from tests.engines.releases import RELEASE
from tests.engines.vision import score
from tests.engines.weights import KEEP
from tests.examples.support import STOCK

pytestmark = pytest.mark.skipif(RELEASE < (0, 29), reason="encoders have no runner of their own")
with_names = pytest.mark.skipif(RELEASE < (0, 30), reason="the proxy passes no names on")
TORCH = {"KVSCRUB_BACKEND": "torch"}


def picture(seed):
    """The second has as many tokens as the others, in another shape."""
    shape = (qwen_vl.SIDE // 2, qwen_vl.SIDE * 2) if seed == 1 else (qwen_vl.SIDE,) * 2
    return Image.fromarray(qwen_vl.pixels(seed, shape=shape))


def scale_the_encoder(llm, factor):
    def scale(model):
        model.visual.merger.mlp[-1].weight.data *= factor

    llm.apply_model(scale)


@contextmanager
def with_the_encoders_runner():
    """vLLM's CPU worker never chooses it."""
    from vllm.v1.worker import cpu_worker
    from vllm.v1.worker.cpu import model_runner
    from vllm.v1.worker.mm_encoder_model_runner import MMEncoderModelRunner

    class Runner(MMEncoderModelRunner, model_runner.CPUModelRunner):
        input_tensor_semaphore = staticmethod(nullcontext)

    with mock.patch.object(
        cpu_worker if RELEASE >= (0, 34) else model_runner, "CPUModelRunner", Runner
    ):
        yield


def encode(model, options, items):
    """Return the `ec_transfer_params` for each image, id and factor for the encoder's weights."""
    runner = with_the_encoders_runner() if INTERPRETED else nullcontext()
    with runner, scenarios.engine(model, options) as llm:
        published = []
        for seed, uuid, factor in items:
            scale_the_encoder(llm, factor)
            published.append(qwen_vl.ask(llm, "image", picture(seed), uuid=uuid).ec_transfer_params)
        return published


def answer_references(model, options, published, salts):
    from vllm.exceptions import VLLMValidationError

    with scenarios.engine(model, options) as llm:
        answers = []
        for transfer, salt in zip(published, salts, strict=True):
            (item,) = transfer.values()
            shape = {name: torch.tensor([value]) for name, value in item["metadata"].items()}
            with pytest.raises(VLLMValidationError, match="Send the encoder's ec_transfer_params"):
                qwen_vl.ask(llm, "image", shape, salt, "photo", ec_transfer_params={1: {}, "a": {}})
            output = qwen_vl.ask(llm, "image", shape, salt, "photo", ec_transfer_params=transfer)
            answers.append((score(output), output.num_cached_tokens))
        return answers


def answer_alone(model, options, items):
    with scenarios.engine(model, options) as llm:
        scores = []
        for seed, _, factor in items:
            scale_the_encoder(llm, factor)
            scores.append(score(qwen_vl.ask(llm, "image", picture(seed))))
        return scores


class Servers:
    def __init__(self, host, store):
        self.model = host.run(qwen_vl.folder_of, host.models)
        self._host, self._store = host, store

    def run(self, function, role, *args, **extra):
        options = vision.options_for(self._host, enable_mm_embeds=True)
        options["mm_encoder_attn_backend"] = "TORCH_SDPA"
        if role:
            options["ec_transfer_config"] = vision.encoder_store(self._store, role)
            options["enable_prefix_caching"] = role == "ec_consumer"
        arguments = function, self.model, options | extra, *args
        return self._host.run(*arguments, environment={} if self._host.has_gpu else TORCH)


@pytest.fixture
def servers(cpu_host, tmp_path):
    return Servers(cpu_host, tmp_path / "store")


@with_names
def test_a_reference_means_the_contents_and_the_weights_that_its_encoder_had(host, tmp_path):
    servers = Servers(host, tmp_path)
    # Two tenants give their images one id, and then the encoder alone gets new weights.
    items = [(0, "photo", 1), (1, "photo", 1), (1, "photo", 1), (1, "photo", -2)]
    right = servers.run(answer_alone, None, items)
    assert min(abs(right[1] - right[0]), abs(right[3] - right[1])) > 1e-3
    published = servers.run(encode, "ec_producer", items)
    answers = servers.run(answer_references, "ec_consumer", published, ["a", "b", "b", "b"])
    scores, hits = zip(*answers, strict=True)
    assert (scores, hits) == (pytest.approx(right, abs=1e-4), (0, 0, 16, 0))


@pytest.mark.skipif(RELEASE < (0, 35), reason="a reference cannot keep its id")
@pytest.mark.long
@pytest.mark.parametrize("setting", [STOCK, KEEP])
def test_a_reference_is_found_if_the_encoder_leaves_out_its_weights(
    servers, cpu_host, cpu_environment, tmp_path, setting
):
    items = [(0, "photo", 1)]
    # A process that has loaded kvscrub once keeps its patches of the renderer.
    with Host.running(cpu_environment | setting, tmp_path, cpu_host.engine_defaults) as host:
        published = Servers(host, tmp_path / "store").run(encode, "ec_producer", items)
    ((answer, _),) = servers.run(answer_references, "ec_consumer", published, ["a"])
    assert [answer] == pytest.approx(servers.run(answer_alone, None, items), abs=1e-4)


@pytest.mark.skipif(RELEASE >= (0, 30), reason="the proxy passes the names on")
def test_an_encoder_gives_an_older_proxy_no_shape_with_which_to_make_a_reference(servers):
    (published,) = servers.run(encode, "ec_producer", [(0, "photo", 1)])
    assert [list(item) for item in published["ec_items"]] == [["mm_hash"]]


def answers_after_a_claim_to_anothers_name(model, options):
    with scenarios.engine(model, options) as llm:
        prompt = {"prompt_token_ids": [qwen_vl.IMAGE], "multi_modal_data": {"image": [picture(0)]}}
        (rendered,) = llm.renderer.render_cmpl([prompt], skip_mm_cache=True)
        if options.get("ec_transfer_config"):
            shape = {"image_grid_thw": torch.tensor([[1, 4, 4]])}
            for uuid in (None, *rendered["mm_hashes"]["image"]):
                with pytest.raises(Exception, match="only an id and a shape"):
                    qwen_vl.ask(llm, "image", shape, uuid=uuid)
        claim = {name: {} for name in rendered["mm_hashes"]["image"]}
        scores = [
            score(qwen_vl.ask(llm, "image", picture(2), uuid=uuid, ec_transfer_params=claim))
            for uuid in ("", "kvscrub")
        ]
        return [*scores, score(qwen_vl.ask(llm, "image", picture(0), "other"))]


@pytest.mark.parametrize("role", [None, "ec_consumer"])
def test_an_item_cannot_take_the_name_of_other_contents(servers, role):
    right = servers.run(answer_alone, None, [(seed, None, 1) for seed in (2, 2, 0)])
    assert servers.run(answers_after_a_claim_to_anothers_name, role) == pytest.approx(
        right, abs=1e-4
    )


def answer_with_contents(model, options, items):
    """Return each score, and whether this server had to encode the image itself."""
    with scenarios.engine(model, options) as llm:
        calls, answers = [], []
        tower = llm.llm_engine.model_executor.driver_worker.get_model().visual
        tower.merger.register_forward_hook(lambda *_: calls.append(1))
        for seed, uuid, factor in items:
            scale_the_encoder(llm, factor)
            calls.clear()
            output = qwen_vl.ask(llm, "image", picture(seed), f"salt {seed}", uuid)
            answers.append((score(output), bool(calls)))
        return answers


def test_servers_that_cache_no_items_still_name_them_by_their_contents(servers):
    uncached = {"mm_processor_cache_gb": 0, "enable_prefix_caching": False}
    first, second = (0, None, 1), (2, None, 1)
    servers.run(encode, "ec_producer", [first], **uncached)
    answers = servers.run(answer_with_contents, "ec_consumer", [second, first], **uncached)
    assert [has_encoded for _, has_encoded in answers] == [True, False]


def test_with_no_names_passed_on_a_copy_of_the_checkpoint_loads_until_it_is_updated(
    servers, tmp_path
):
    items = [(0, "photo", 1), (1, "photo", 1), (2, None, 1), (2, None, -2)]
    right = servers.run(answer_alone, None, items)
    servers.run(encode, "ec_producer", items[:3])
    # vLLM's hash of an image covers the model's path, so the copy takes the original's place.
    moved = shutil.move(servers.model, tmp_path / "original")
    shutil.copytree(moved, servers.model, copy_function=shutil.copy)
    answers = servers.run(answer_with_contents, "ec_consumer", items[1::-1] + items[2:])
    scores, has_encoded = zip(*answers, strict=True)
    assert scores == pytest.approx(right[1::-1] + right[2:], abs=1e-4)
    assert has_encoded == (False, False, False, True)
