"""A store returns the wrong bytes, and the answer is still that of an engine with no connector."""

import os
import time
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.engines import scenarios
from tests.engines.cold import TOKENS, cold_answers, like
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
from tests.engines.releases import ALIGNED_STATE, RELEASE, needs_0_36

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
    folders = sorted(engine.folder.iterdir(), key=os.path.getmtime)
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


def load_sound_then_damaged(model, options, folder, is_async, prompts, damage_store, how):
    with engine(model, options, folder, is_async) as one:
        other, prompt = prompts
        assert one.ask(other).hit_tokens == one.ask(prompt).hit_tokens == 0
        sound = one.ask(prompt)
        damage_store(one, how)
        damaged, again = one.ask(prompt), one.ask(prompt)
        one.memory.is_writing_nothing = False
        return sound, damaged, again, one.ask(other), one.driver.status["details"]["checksums"]


def answers_with_no_connector(model, options, prompts):
    with driving(model, options, watched=False) as driver:
        return cold_answers(driver, prompts)


@pytest.fixture(scope="module")
def cold(cpu_host):
    known = {}

    def cold(prompts, model="dense"):
        if (key := (model, repr(prompts))) not in known:
            arguments = cpu_host.model(model), options_for(cpu_host, model), prompts
            known[key] = like(cpu_host.run(answers_with_no_connector, *arguments), cpu_host)
        return known[key]

    return cold


def options_for(host, model, **options):
    options |= {"enable_prefix_caching": True, "num_gpu_blocks_override": 24}
    return host.engine_defaults | options | (ALIGNED_STATE if "hybrid" in model else {})


def prompts_of(length):
    return [scenarios.random_prompt(seed, length) for seed in range(2)]


def log_lines(host):
    return [line for line in host.last_log.splitlines() if "kvscrub: corrupt block" in line]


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


def case(store, how, *marks, model="dense", length=LENGTH, **options):
    name = "-".join(map(str, [store, how, model, length, *options]))
    return pytest.param(store, how, model, length, options, marks=marks, id=name)


SLOW, LONG = pytest.mark.slow, pytest.mark.long
NEEDS_0_26 = pytest.mark.skipif(
    RELEASE < (0, 26), reason="a test cannot make this release's offloading pass over host memory"
)


@pytest.mark.parametrize(
    ("store", "how", "model", "length", "options"),
    [
        case("offloading", MIXED_UP, LONG),
        case("offloading", FLIPPED, async_scheduling=True),
        case("offloading", UNWRITTEN, LONG),
        case("offloading", MIXED_UP, length=32),
        case("offloading", MIXED_UP, LONG, length=32, async_scheduling=True),
        case("offloading", FLIPPED, SLOW, model="mamba2_hybrid"),
        case("offloading", MIXED_UP, LONG, model="mamba2_hybrid", async_scheduling=True),
        case("offloading", MIXED_UP, LONG, model="sliding_window"),
        case("synchronous offloading", MIXED_UP, needs_0_36, LONG, async_scheduling=True),
        case("synchronous offloading", FLIPPED, needs_0_36, LONG, length=32),
        case("synchronous offloading", MIXED_UP, needs_0_36, LONG, model="mamba2_hybrid"),
        case("files", FLIPPED, NEEDS_0_26),
        case("files", MIXED_UP, NEEDS_0_26, LONG),
        case("files", UNWRITTEN, NEEDS_0_26, LONG),
        case("simple", MIXED_UP),
        case("simple", FLIPPED, LONG, async_scheduling=True),
        case("simple", UNWRITTEN, LONG, model="mamba2_hybrid"),
        case("example", FLIPPED, SLOW),
        case("example", MIXED_UP, LONG, async_scheduling=True),
        case("example", UNWRITTEN, LONG),
        case("multi", MIXED_UP, LONG),
        case("third party", MIXED_UP, LONG),
        case("third party", UNWRITTEN, LONG),
        case("synchronous third party", MIXED_UP),
        case("synchronous third party", UNWRITTEN, LONG, async_scheduling=True),
    ],
)
def test_a_damaged_load_is_recomputed_and_then_refused(
    cpu_host, cold, tmp_path, store, how, model, length, options
):
    store, prompts = STORES[store], prompts_of(length)
    right_for_other, right = cold(prompts, model)
    options = options_for(cpu_host, model, kv_transfer_config=store.config(tmp_path), **options)
    arguments = cpu_host.model(model), options, tmp_path, store.is_async, prompts, store.damage, how
    sound, damaged, again, other, status = cpu_host.run(
        load_sound_then_damaged, *arguments, environment=BY_DEFAULT
    )

    assert [one.answer for one in (sound, damaged, again)] == [right] * 3
    assert other.answer == right_for_other
    for result in sound, other:
        assert result.hit_tokens >= 31
        assert result.verified
        assert (result.corrupt, result.unverified) == (0, 0)
    assert damaged.corrupt
    assert (again.hit_tokens, again.corrupt) == (0, 0)
    (line,) = log_lines(cpu_host)
    assert "found after a load" in line
    assert f"the KV connector {store.name}" in line
    # An unknown connector's blocks are not cleared, so an unwritten one can hold anything.
    if (store.name, how) != (UNKNOWN, UNWRITTEN):
        assert [kind for kind, words in WORDS.items() if words in line] == [how] * (how != FLIPPED)
    checked = "checked only for" if store.name == UNKNOWN else "compared with"
    assert f"{store.name}'s loads are {checked}" in status


def load_nothing_into_used_blocks(model, options, folder, prompts):
    with engine(model, options, folder) as earlier:
        earlier.ask(prompts[0])
    with engine(model, options, folder) as one:
        one.memory.saved, one.memory.is_writing_nothing = earlier.memory.saved, True
        one.ask(prompts[1])
        return one.ask(prompts[0])


def test_a_load_that_leaves_another_requests_bytes_is_recomputed(cpu_host, cold, tmp_path):
    """The engine has never computed this prompt, and does not clear this connector's targets."""
    prompts = prompts_of(LENGTH)
    options = options_for(cpu_host, "dense", kv_transfer_config=third_party(tmp_path))
    arguments = cpu_host.model("dense"), options | ONE_REQUEST, tmp_path, prompts
    result = cpu_host.run(load_nothing_into_used_blocks, *arguments, environment=BY_DEFAULT)
    assert (result.answer, result.corrupt) == (cold(prompts)[0], 2)


def load_at_once_into_cached_blocks(model, options, folder, prompts):
    with engine(model, options, folder) as one:
        for prompt in prompts:
            one.ask(prompt)
        driver = one.driver
        driver.start("keeps a step in flight", prompts[1][:2], 12)
        # A round of the background check is now due, and the load starts before it is sent.
        time.sleep(0.2)
        driver.step()
        driver.add("loads", prompts[0], TOKENS, logprobs=0)
        driver.finish()
        return driver.answer("loads"), driver.outputs["loads"].num_cached_tokens


def test_a_load_that_overtakes_the_background_check_is_no_alarm(cpu_host, cold, tmp_path):
    prompts, connector = prompts_of(LENGTH), connector_config("LoadsAtOnce", THIRD_PARTY)
    options = options_for(cpu_host, "dense", kv_transfer_config=connector, async_scheduling=True)
    arguments = cpu_host.model("dense"), options | {"num_gpu_blocks_override": 5}, tmp_path, prompts
    environment = {"KVSCRUB_SCRUB_PERIOD": "0.001"}
    result = cpu_host.run(load_at_once_into_cached_blocks, *arguments, environment=environment)
    assert result == (cold(prompts)[0], 32)


def load_after_a_local_hit(model, options, folder, prompt, damage_store):
    with engine(model, options, folder) as one:
        one.ask(scenarios.random_prompt(9, LENGTH))
        one.ask(prompt)
        results = []
        for is_damaged in False, True:
            if is_damaged:
                damage_store(one, FLIPPED)
            # This computes the first block, with other rounding than the stored copy may have.
            one.ask(prompt[:18], skip_reading_prefix_cache=True)
            results.append(one.ask(prompt, keeps_hits=True))
        return results


@pytest.mark.parametrize("store", ["offloading", pytest.param("simple", marks=LONG)])
def test_a_load_after_a_local_hit(cpu_host, cold, tmp_path, store):
    store, prompts = STORES[store], prompts_of(LENGTH)
    options = options_for(cpu_host, "dense", kv_transfer_config=store.config(tmp_path))
    arguments = cpu_host.model("dense"), options, tmp_path, prompts[1], store.damage
    sound, damaged = cpu_host.run(load_after_a_local_hit, *arguments, environment=BY_DEFAULT)
    assert sound == (cold(prompts)[1], 32, 1, 0, 0)
    assert (damaged.answer, damaged.corrupt) == (cold(prompts)[1], 1)


@contextmanager
def other_rounding(driver):
    """Change the last bits of every value, as another batch size can."""
    embedding = driver.worker.model_runner.model.model.embed_tokens
    with embedding.register_forward_hook(lambda _, __, output: output + output.abs() * 1e-6):
        yield


def compute_twice_then_load(model, options, folder, prompt):
    with engine(model, options, folder) as one:
        one.ask(prompt)
        with other_rounding(one.driver):
            assert one.ask(prompt, skip_reading_prefix_cache=True).hit_tokens == 0
        return one.ask(prompt)


@NEEDS_0_26
def test_a_hash_that_is_computed_again_with_other_rounding_is_no_alarm(cpu_host, cold, tmp_path):
    prompts = prompts_of(LENGTH)
    options = options_for(cpu_host, "dense", kv_transfer_config=offloading(tmp_path))
    arguments = cpu_host.model("dense"), options, tmp_path, prompts[0]
    assert cpu_host.run(compute_twice_then_load, *arguments) == (cold(prompts)[0], 32, 2, 0, 0)


def load_over_a_hit_with_other_rounding(model, options, folder, prompt):
    with engine(model, options, folder) as one:
        one.ask(prompt)
        with other_rounding(one.driver):
            one.ask(prompt[:18])
        return [one.ask(prompt, keeps_hits=True) for _ in range(2)]


@SLOW
def test_a_load_that_writes_over_a_local_hit_is_no_alarm(cpu_host, cold, tmp_path):
    prompts = prompts_of(LENGTH)
    options = options_for(cpu_host, "dense", kv_transfer_config=STORES["example"].config(tmp_path))
    arguments = cpu_host.model("dense"), options, tmp_path, prompts[0]
    for result in cpu_host.run(load_over_a_hit_with_other_rounding, *arguments):
        assert (result.answer, result.hit_tokens, result.corrupt) == (cold(prompts)[0], 32, 0)


def load_a_peers_copy_from_a_shared_store(model, options, folder, prompt):
    with engine(model, options, folder) as one:
        one.ask(prompt)
        damage(one.pages(), [], FLIPPED)
        return one.ask(prompt)


def test_a_store_that_peers_may_write_can_return_other_rounding(cpu_host, cold, tmp_path):
    prompts = prompts_of(LENGTH)
    options = options_for(cpu_host, "dense", kv_transfer_config=third_party(tmp_path))
    arguments = cpu_host.model("dense"), options, tmp_path, prompts[0]
    result = cpu_host.run(load_a_peers_copy_from_a_shared_store, *arguments)
    assert result == (cold(prompts)[0], 32, 1, 0, 1)


def load_an_earlier_runs_files(model, options, folder, prompts):
    with engine(model, options, folder) as earlier:
        with other_rounding(earlier.driver):
            earlier.ask(prompts[0])
        theirs = files_of(earlier, 2)
    time.sleep(1.1)
    with engine(model, options, folder) as one:
        # It computes the same blocks, and vLLM keeps the files that are there.
        assert one.ask(prompts[0], skip_reading_prefix_cache=True).hit_tokens == 0
        one.ask(prompts[1])
        ours = files_of(one, 4)[2:]
        sound = one.ask(prompts[0])
        times = [os.path.getmtime(path) for path in theirs]
        edit_files(theirs, ours, MIXED_UP)
        for path, seconds in zip(theirs, times, strict=True):
            os.utime(path, (seconds, seconds))
        files_of(one, 4)
        return sound, one.ask(prompts[0])


@SLOW
@NEEDS_0_26
def test_an_earlier_runs_file_may_have_other_rounding_but_not_another_prompt(
    cpu_host, cold, tmp_path
):
    prompts = prompts_of(LENGTH)
    options = options_for(cpu_host, "dense", kv_transfer_config=with_files(tmp_path))
    arguments = cpu_host.model("dense"), options, tmp_path, prompts
    # Without this, some releases give each run other hashes.
    environment = BY_DEFAULT | {"PYTHONHASHSEED": "0"}
    sound, mixed_up = cpu_host.run(load_an_earlier_runs_files, *arguments, environment=environment)
    assert sound == (cold(prompts)[0], 32, 0, 0, 1)
    assert (mixed_up.answer, mixed_up.corrupt) == (cold(prompts)[0], 2)
