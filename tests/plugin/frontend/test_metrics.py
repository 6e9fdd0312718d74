"""What the exporter makes of statuses. `test_routes.py` reads the metrics of a real server."""

import os
import subprocess
import sys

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


def test_a_setting_that_changes_leaves_no_old_labels():
    def described():
        (family,) = [family for family in REGISTRY.collect() if family.name == "kvscrub_info"]
        return [(sample.labels["on_nan"], sample.value) for sample in family.samples]

    def worker(rank, on_nan):
        return status_when_off(rank) | {"settings": {"on_nan": on_nan}}

    exporter = Exporter()
    exporter.export({0: [worker(0, "recover"), worker(1, "recover")]})
    assert described() == [("recover", 1)]
    exporter.export({0: [worker(0, "off"), worker(1, "off")]})
    assert described() == [("off", 1)]
    exporter.export({})


KILLED_AFTER_A_SCRAPE = """
import os, signal, sys
from prometheus_client import CollectorRegistry, Gauge, generate_latest, multiprocess

if changes := sys.argv[1]:
    from kvscrub.plugin.frontend.metrics import Exporter
    from kvscrub.plugin.messages.status import status_when_off

    Exporter().export({0: [status_when_off(0) | eval(changes)]})
Gauge("of_vllm", "", multiprocess_mode="sum").set(1)
multiprocess.MultiProcessCollector(registry := CollectorRegistry())
print(generate_latest(registry).decode(), flush=True)
os.kill(os.getpid(), signal.SIGKILL)
"""


def test_a_killed_process_leaves_nothing_for_the_next_one_to_show(tmp_path):
    """`test_restarts.py` does the same with real servers."""

    def scrape(changes):
        environment = os.environ | {"PROMETHEUS_MULTIPROC_DIR": str(tmp_path)}
        command = [sys.executable, "-c", KILLED_AFTER_A_SCRAPE, str(changes)]
        return subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True).stdout

    old = scrape({"cached_blocks": 1, "oldest_cached_seconds": 777.0, "retention_seconds": 777.0})
    assert (old.count("} 777.0"), old.count('mode="off"')) == (2, 1)
    assert 'kvscrub_protected{engine="0",rank="0"} 0.0' in old

    new = scrape({"protected": True, "settings": {"mode": "free"}})
    assert ("777" in new, 'mode="off"' in new, 'mode="free"' in new) == (False, False, True)
    assert 'kvscrub_protected{engine="0",rank="0"} 1.0' in new

    without_kvscrub = scrape("")
    assert "of_vllm 3.0" in without_kvscrub
    assert "kvscrub" not in without_kvscrub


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
