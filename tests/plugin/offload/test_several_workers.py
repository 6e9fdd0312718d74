"""A forget in the pools of two tensor-parallel ranks, whose workers have processes of their own."""

import time
from hashlib import sha256

import pytest

import kvscrub
from tests.engines import scenarios
from tests.engines.host_copies import vllms_own_copier
from tests.engines.host_pools import block_files, offload_to_real_pools, slots_with_data
from tests.engines.offloading import OFFLOADING, SIMPLE, connector_config, with_files
from tests.engines.processes import FORKED
from tests.engines.releases import needs_0_35
from tests.plugin.offload.test_erasure import LEAVES, MOST_STEPS, STAYS, TORCH
from tests.plugin.offload.test_reused_slots import PROMPT, engine_for

SMALL = {"cpu_bytes_to_use": 256 << 10}
STORES = {
    "offloading": lambda folder: connector_config(OFFLOADING, **SMALL),
    "simple": lambda folder: connector_config(SIMPLE, **SMALL),
    "files": lambda folder: with_files(folder, **SMALL),
    "canonical": lambda folder: with_files(folder, canonical_layout=True, **SMALL),
}


class PoolReader:
    """A `worker_extension_cls`."""

    def digest_copies(self):
        return digests(slots_with_data().values())


def digests(copies):
    return sorted(sha256(copy).hexdigest() for copy in copies)


def copies_in(llm, folder):
    """Each rank's copies, and the files."""
    return llm.collective_rpc("digest_copies"), digests(p.read_bytes() for p in block_files(folder))


def ask(llm, prompt, salt):
    (output,) = scenarios.generate(llm, [prompt], salt)
    # An idle engine of an older release takes no step, and so ends no store. This fills no block.
    scenarios.generate(llm, [prompt[:2]])
    return list(output.outputs[0].token_ids), output.num_cached_tokens


def stored_copies(llm, folder, has_files):
    for _ in range(MOST_STEPS):
        by_rank, files = copies_in(llm, folder)
        if not has_files or len(files) == len(by_rank[0]):
            return by_rank, files
        time.sleep(0.01)
    raise AssertionError("the files are not written")


def forget_on_two_ranks(model, options, folder, store):
    has_files = store in ("files", "canonical")
    with pytest.MonkeyPatch.context() as patches, vllms_own_copier():
        if store == "simple":
            offload_to_real_pools(patches).is_hurried = True
        with scenarios.engine(model, options) as llm:
            answer, _ = ask(llm, PROMPT, STAYS)
            alone = by_rank, _ = stored_copies(llm, folder, has_files)
            assert [bool(copies) for copies in by_rank] == [True, True]
            kvscrub.forget(llm, STAYS)
            assert copies_in(llm, folder) == ([[], []], []), "a forget left a copy"

            # The first tenant fills the pool, and the second takes some of its slots.
            for seed in range(3, 9):
                ask(llm, scenarios.random_prompt(seed, len(PROMPT)), LEAVES)
            ask(llm, PROMPT, STAYS)
            receipt = kvscrub.forget(llm, LEAVES)
            assert (receipt["offloaded_blocks"] > 0, receipt["not_reached"]) == (True, [])
            assert stored_copies(llm, folder, has_files) == alone, "the copies differ"
            assert llm.reset_prefix_cache()
            assert ask(llm, PROMPT, STAYS) == (answer, 64)


@pytest.mark.long
@pytest.mark.parametrize(
    ("store", "name"),
    [
        ("offloading", "dense"),
        ("simple", "dense"),
        ("files", "uneven_windows"),
        pytest.param("canonical", "uneven_windows", marks=needs_0_35),
    ],
)
def test_a_forget_erases_the_copies_of_every_rank(cpu_host, tmp_path, store, name):
    workers = {"tensor_parallel_size": 2, "worker_extension_cls": f"{__name__}.PoolReader"}
    arguments = *engine_for(cpu_host, name, STORES[store](tmp_path), **workers), tmp_path, store
    cpu_host.run(forget_on_two_ranks, *arguments, environment=FORKED | TORCH)
