"""Which cache groups count as the drafter's, in vLLM's real planner and scheduler."""

from functools import partial

import pytest

from kvscrub.plugin.workarounds import draft_groups
from tests.engines import scheduling
from tests.engines.releases import RELEASE
from tests.engines.scenarios import prepare_vllm, random_prompt

pytestmark = pytest.mark.hooks

VLLM_FLAGS_BY_ITSELF = RELEASE >= (0, 33)
# From 0.31 vLLM flags the last layer's group for MTP, which leaves the rule the other methods.
UNIDENTIFIED = {"method": "eagle"} if RELEASE >= (0, 31) else {}
THREE_CACHES = ["attention", "compressed", "ring"]
UNIDENTIFIED_WARNINGS = ("cannot tell which cache groups", "could be identified as the draft")

needs_rule = pytest.mark.skipif(VLLM_FLAGS_BY_ITSELF, reason="the runner marks its drafter")
needs_packing = pytest.mark.skipif(RELEASE < (0, 29), reason="no packed grouping of hybrids")


def hybrid(drafter=("attention",), prefix="mtp", target=("attention",)):
    """Six recurrent layers, two of attention, and the drafter's."""
    layers = [target if index % 4 == 3 else ["state"] for index in range(8)]
    names = {f"model.layers.{at}.{kind}": kind for at, kinds in enumerate(layers) for kind in kinds}
    return names | {f"{prefix}.layers.8.{at}": kind for at, kind in enumerate(drafter)}


@pytest.fixture
def run(cpu_host, tmp_path):
    def run(function, *args, setting="", environment=(), **options):
        environment = {"KVSCRUB_DRAFT_GROUPS": setting, **dict(environment)}
        options = {"speculation": UNIDENTIFIED} | options
        return cpu_host.run(function, tmp_path, options, *args, environment=environment)

    return run


def flagged_groups(folder, options, *stages):
    """The layers of each group that the scheduler takes for the drafter's, and of the others."""
    # An earlier engine in this process may have logged the same warning.
    draft_groups._log_once.cache_clear()
    groups = scheduling.Scheduling(scheduling.make_config(folder, **options), *stages).groups
    return [[g.layer_names for g in groups if g.is_eagle_group is flag] for flag in (True, False)]


def has_drafter(layer_names):
    return any(name.startswith("mtp.") for name in layer_names)


def warnings_in(host):
    return sum(map(host.last_log.count, UNIDENTIFIED_WARNINGS))


@needs_rule
class TestTheRule:
    @pytest.mark.parametrize(
        ("layers", "layout"),
        [
            (hybrid(["attention", "window", "window"]), "LBNHC"),
            pytest.param(hybrid(THREE_CACHES, target=THREE_CACHES), "BLNHC", marks=needs_packing),
        ],
        ids=["by-page-size", "packed"],
    )
    def test_three_caches_in_two_groups(self, run, cpu_host, layers, layout):
        flagged, others = run(flagged_groups, layers, setting="on", layout=layout)
        assert [has_drafter(group) for group in flagged] == [True, True]
        assert not any(map(has_drafter, others))
        assert len(others) >= 2
        assert warnings_in(cpu_host) == 0

    def test_a_later_pipeline_stages_drafter_keeps_its_flag(self, run):
        layers = list(hybrid(["window"]).items())
        flagged, _ = run(flagged_groups, dict(layers[:4]), dict(layers[4:]), setting="on")
        assert flagged == [[]]

    def test_a_drafter_under_the_targets_prefix_flags_nothing_and_is_warned_of(self, run, cpu_host):
        flagged, _ = run(flagged_groups, hybrid(prefix="model"), setting="on")
        assert (flagged, warnings_in(cpu_host)) == ([], 1)

    def test_without_mamba_there_is_no_warning(self, run, cpu_host):
        layers = {"model.layers.0.attn": "attention", "model.layers.1.attn": "window"}
        flagged, _ = run(flagged_groups, layers, setting="on")
        assert (flagged, warnings_in(cpu_host)) == ([], 0)

    @pytest.mark.parametrize("prefix", ["mtp", "model"])
    @pytest.mark.parametrize(
        "options",
        [
            {"drafts": 0},
            {"speculation": {"method": "ngram"}},
            pytest.param(
                {"speculation": {"disable_eagle_block_drop": True}},
                marks=pytest.mark.skipif(RELEASE < (0, 30), reason="the drop has no switch"),
            ),
        ],
        ids=["no-speculation", "ngram", "switched-off"],
    )
    def test_without_the_drop_there_is_no_flag_and_no_warning(self, run, cpu_host, options, prefix):
        flagged, _ = run(flagged_groups, hybrid(prefix=prefix), setting="on", **options)
        assert (flagged, warnings_in(cpu_host)) == ([], 0)

    @pytest.mark.parametrize(
        "switch", [{"setting": "off"}, {"setting": "on", "environment": {"KVSCRUB_MODE": "off"}}]
    )
    def test_switched_off_it_flags_nothing(self, run, switch):
        assert run(flagged_groups, hybrid(), **switch)[0] == []

    @pytest.mark.skipif(RELEASE < (0, 31), reason="vLLM flags no group of this model")
    def test_vllms_own_flags_stand(self, run):
        layers = hybrid(["attention", "window", "window"])
        stock = run(flagged_groups, layers, setting="off", speculation={})
        assert len(stock[0]) == 1
        assert run(flagged_groups, layers, setting="on", speculation={}) == stock

    def test_auto_leaves_an_engine_with_a_connector_alone(self, run):
        assert run(flags_with_a_connector, hybrid()) == []


def flags_with_a_connector(folder, options, layers):
    from vllm.config import KVTransferConfig

    config = scheduling.make_config(folder, **options)
    config.kv_transfer_config = KVTransferConfig("DecodeBenchConnector", kv_role="kv_both")
    (planned,) = scheduling.plan(config, layers)
    return [group for group in planned.kv_cache_groups if group.is_eagle_group]


def measure_hits(folder, options, layers):
    """Each of 32 prompts is sent, sent again, and extended. Then four share a prefix."""
    engine = scheduling.Scheduling(scheduling.make_config(folder, **options), layers)
    lookups = []
    for length in range(192, 224):
        prompt = random_prompt(length, length)
        engine.serve(prompt)
        lookups += [engine.serve(prompt), engine.serve(prompt + random_prompt(0, 40))]
    shared = [engine.serve(random_prompt(1, 100) + random_prompt(tail, 90)) for tail in range(2, 6)]
    return {
        "overstated": sum(claimed > held for claimed, held in lookups),
        "hit tokens": sum(claimed for claimed, _ in lookups),
        "shared prefix": sum(claimed for claimed, _ in shared),
    }


@needs_rule
class TestAutoFlagsOnlyWhereThatHelps:
    @pytest.fixture
    def compare(self, run):
        def compare(layers, **options):
            hits = {s: run(measure_hits, layers, setting=s, **options) for s in ("off", "on")}
            print(hits)
            flagged, _ = run(flagged_groups, layers, **options)
            return hits["off"], hits["on"], bool(flagged)

        return compare

    @pytest.mark.parametrize("drafter", ["attention", "one_head"])
    def test_a_drafter_with_full_attention(self, compare, drafter):
        stock, flagged, auto_flags = compare(hybrid([drafter]))
        assert flagged["hit tokens"] <= stock["hit tokens"]
        assert (flagged["overstated"], auto_flags) == (0, False)

    @pytest.mark.parametrize("drafter", ["window", "narrow"])
    def test_a_sliding_window_or_a_larger_block(self, compare, drafter):
        stock, flagged, auto_flags = compare(hybrid([drafter]))
        assert all(flagged[figure] <= stock[figure] for figure in stock)
        assert (stock["overstated"], auto_flags) == (0, False)

    def test_a_target_with_two_block_sizes(self, compare):
        stock, flagged, auto_flags = compare(hybrid() | {"model.layers.7.attention": "narrow"})
        assert flagged["hit tokens"] > 2 * stock["hit tokens"]
        assert flagged["shared prefix"] >= stock["shared prefix"]
        assert (flagged["overstated"], auto_flags) == (0, True)

    @needs_packing
    @pytest.mark.parametrize("retention", [0, None])
    def test_the_packed_path(self, compare, retention):
        layers = hybrid(THREE_CACHES, target=THREE_CACHES)
        options = {"layout": "BLNHC", "prefix_cache_retention_interval": retention}
        stock, flagged, auto_flags = compare(layers, **options)
        assert stock["hit tokens"] > 0
        assert (flagged, auto_flags) == (stock, False)


def what_is_wrapped():
    from vllm.v1.core import kv_cache_utils

    prepare_vllm()
    return [name for name, value in vars(kv_cache_utils).items() if isinstance(value, partial)]


def test_a_release_that_marks_its_drafter_is_left_alone(cpu_host):
    wrapped = cpu_host.run(what_is_wrapped, environment={"KVSCRUB_DRAFT_GROUPS": "on"})
    assert bool(wrapped) != VLLM_FLAGS_BY_ITSELF
