"""What the exporter makes of statuses. `test_routes.py` reads the metrics of a real server."""

from prometheus_client import REGISTRY

from kvscrub.plugin.frontend.metrics import Exporter
from kvscrub.plugin.messages.status import status_when_off


def series(name):
    samples = (sample for family in REGISTRY.collect() for sample in family.samples)
    return {
        sample.labels["engine"]: sample.value
        for sample in samples
        if sample.name == name and sample.labels.get("cause", "reset") == "reset"
    }


def test_an_engine_that_is_scaled_away_leaves_the_metrics():
    worker = status_when_off(0) | {"protected": True}
    worker["cleared_by_cause"]["reset"]["blocks"] = 12
    exporter = Exporter()
    exporter.export({0: [worker], 1: [worker]})
    exporter.export_unprotected()
    assert series("kvscrub_protected") == {"0": 0, "1": 0}

    exporter.export({0: [worker]})
    assert series("kvscrub_protected") == {"0": 1}
    assert series("kvscrub_blocks_cleared_total") == {"0": 12}
    exporter.export({})


def test_the_nan_counters_leave_when_any_worker_stops_checking():
    def recovered():
        return REGISTRY.get_sample_value("kvscrub_nan_requests_total", {"outcome": "recovered"})

    checking, exporter = status_when_off(0) | {"nan_requests": {"recovered": 0}}, Exporter()
    exporter.export({0: [checking, checking | {"rank": 1}]})
    assert recovered() == 0
    exporter.export({0: [checking, status_when_off(1)]})
    assert recovered() is None
    exporter.export({})


def test_checksums_are_counted_once_for_each_engine_that_has_them():
    def totals():
        names = "kvscrub_blocks_verified_total", "kvscrub_corrupt_blocks_total"
        by_occasion = [REGISTRY.get_sample_value(name, {"when": "load"}) for name in names]
        return [*by_occasion, REGISTRY.get_sample_value("kvscrub_unverified_loads_total")]

    exporter = Exporter()
    exporter.export({0: [status_when_off(0)]})
    assert totals() == [None] * 3
    counts = {"verified_blocks": {"load": 7}, "corrupt_blocks": {"load": 2}, "unverified_loads": 1}
    ranks = [status_when_off(rank) | {"verify": "on", **counts} for rank in range(2)]
    for _ in range(2):
        exporter.export({0: ranks, 1: ranks, 2: [status_when_off(0)]})
        assert totals() == [14, 4, 2]
    exporter.export({})
