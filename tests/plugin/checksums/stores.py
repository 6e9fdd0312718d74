"""Engines whose prompts are answered from a connector's store, and ways to damage it."""

import os
import time
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.engines import scenarios
from tests.engines.cold import TOKENS, cold_answers
from tests.engines.driver import driving
from tests.engines.offloading import (
    OFFLOADING,
    SIMPLE,
    THIRD_PARTY,
    connector_config,
    multi,
    offload_to_host_memory,
    use_primary_tier,
    with_files,
)
from tests.engines.releases import ALIGNED_STATE, RELEASE

EXAMPLE, UNKNOWN = "ExampleConnector", "LoadsInStep"
MIXED_UP, FLIPPED, UNWRITTEN = "mixed up", "flipped", "unwritten"
WORDS = {MIXED_UP: "a mix-up", UNWRITTEN: "nothing but zeros"}
LENGTH = 37
ONE_REQUEST = {"num_gpu_blocks_override": 4, "max_model_len": 48}
BY_DEFAULT = {"KVSCRUB_VERIFY": ""}
"""With this, the host lets a corrupt block be logged."""


class Result(NamedTuple):
    answer: tuple
    hit_tokens: int
    verified: int
    corrupt: int
    unverified: int


class Engine:
    """Every prompt is answered from the store, unless `keeps_hits` is given."""

    def __init__(self, driver, memory, folder):
        self.driver, self.memory, self.folder = driver, memory, Path(folder)

    def ask(self, prompt, keeps_hits=False, **options):
        driver, before = self.driver, self._counts()
        name = f"request {len(driver.outputs)}"
        if not keeps_hits:
            assert driver.llm.reset_prefix_cache()
        driver.add(name, prompt, TOKENS, logprobs=0, **options)
        # The file tier answers on threads of its own.
        driver.step_until(lambda: driver.tokens(name) or time.sleep(0.002))
        driver.finish()
        self.end_stores()
        counts = (after - its for after, its in zip(self._counts(), before, strict=True))
        return Result(driver.answer(name), driver.outputs[name].num_cached_tokens, *counts)

    def end_stores(self):
        for _ in range(3):
            self.driver.core.step_fn()

    def _counts(self):
        status = self.driver.status
        by_occasion = status["verified_blocks"], status["corrupt_blocks"]
        assert sum(status["corrupt_blocks"].values()) == status["corrupt_blocks"]["load"]
        return *(counts["load"] for counts in by_occasion), status["unverified_loads"]

    def pages(self):
        """Every page in host memory, in the order in which they were stored."""
        saved = self.memory.saved.values()
        return [page for one in saved for page in (one if isinstance(one, list) else [one])]


@contextmanager
def engine(model, options, folder, is_async=True):
    from tests.engines.third_party import NeverFlushes, Shared

    with pytest.MonkeyPatch.context() as patches:
        memory = offload_to_host_memory(patches)
        memory.is_hurried = True
        patches.setattr(NeverFlushes, "shared", Shared(memory, is_async), raising=False)
        with driving(model, options, watched=False) as driver:
            if "secondary_tiers" in options["kv_transfer_config"]["kv_connector_extra_config"]:
                use_primary_tier(memory, driver)
            yield Engine(driver, memory, folder)


@torch.inference_mode()
def damage(pages, others, how):
    """`pages` have the bytes of one prompt, and `others` those of another."""
    if how == FLIPPED:
        pages[-1].view(torch.uint8)[(0,) * pages[-1].dim()] ^= 1
        return
    for page, other in zip(pages, others, strict=True):
        page.copy_(other if how == MIXED_UP else torch.zeros_like(page))


def damage_host_memory(engine, how):
    pages = engine.pages()
    engine.memory.is_writing_nothing = how == UNWRITTEN
    if how != UNWRITTEN:
        damage(pages[len(pages) // 2 :], pages[: len(pages) // 2], how)


def damage_examples_files(engine, how):
    folders = sorted(engine.folder.glob("*/"), key=os.path.getmtime)
    other_paths, paths = (sorted(folder.iterdir()) for folder in folders)
    pages, others = ([load_file(p)["kv_cache"].clone() for p in ps] for ps in (paths, other_paths))
    damage(pages, others, how)
    for path, page in zip(paths, pages, strict=True):
        save_file({"kv_cache": page}, path)


def files_of(engine, count):
    """The file tier's files, oldest first. Afterwards, no load is served from host memory."""
    deadline = time.monotonic() + 60
    while len(paths := list(engine.folder.rglob("*.bin"))) < count:
        assert time.monotonic() < deadline
        engine.end_stores()
    engine.end_stores()
    assert engine.driver.llm.reset_prefix_cache(reset_connector=True)
    return sorted(paths, key=os.path.getmtime)


def edit_files(paths, other_paths, how):
    pages, others = (
        [torch.frombuffer(bytearray(path.read_bytes()), dtype=torch.uint8) for path in some]
        for some in (paths, other_paths)
    )
    damage(pages, others, how)
    for path, page in zip(paths, pages, strict=True):
        path.write_bytes(page.numpy().tobytes())


def damage_tiers_files(engine, how):
    paths = files_of(engine, 4)
    edit_files(paths[2:], paths[:2], how)


def answers_with_no_connector(model, options, prompts):
    with driving(model, options, watched=False) as driver:
        return cold_answers(driver, prompts)


def options_for(host, model, **options):
    options |= {"enable_prefix_caching": True, "num_gpu_blocks_override": 24}
    return host.engine_defaults | options | (ALIGNED_STATE if "hybrid" in model else {})


def prompts_of(length):
    return [scenarios.random_prompt(seed, length) for seed in range(2)]


class Store(NamedTuple):
    name: str
    config: object
    """Takes a folder."""
    damage: object = damage_host_memory
    is_async: bool = True


def offloading(folder):
    return connector_config(OFFLOADING)


def third_party(folder):
    return connector_config(UNKNOWN, THIRD_PARTY)


STORES = {
    "offloading": Store(OFFLOADING, offloading),
    "synchronous offloading": Store(
        OFFLOADING, lambda folder: connector_config(OFFLOADING, sync_load_budget_bytes=1 << 30)
    ),
    "files": Store(OFFLOADING, with_files, damage_tiers_files),
    "simple": Store(SIMPLE, lambda folder: connector_config(SIMPLE)),
    "example": Store(
        EXAMPLE,
        lambda folder: connector_config(EXAMPLE, shared_storage_path=str(folder)),
        damage_examples_files,
    ),
    "multi": Store(OFFLOADING, lambda folder: multi(offloading(folder))),
    "third party": Store(UNKNOWN, third_party),
    "synchronous third party": Store(UNKNOWN, third_party, is_async=False),
}


SLOW, LONG = pytest.mark.slow, pytest.mark.long
NEEDS_0_26 = pytest.mark.skipif(
    RELEASE < (0, 26), reason="a test cannot make this release's offloading pass over host memory"
)
