"""With no setting, checksums are on where they can work. Elsewhere status says why they are not."""

import pytest

from kvscrub.cuda.reader import Records
from tests.engines.corruption import NO_BACKGROUND, UNVERIFIED, VERIFY
from tests.engines.driver import driving
from tests.engines.host import HostError

TORCH = {"KVSCRUB_BACKEND": "torch"}


def with_no_change(patches):
    pass


def with_a_read_that_gives_one_checksum(patches):
    wait = Records.wait
    patches.setattr(Records, "wait", lambda *args: (wait(*args)[0] * 0 + 1, wait(*args)[1]))


def with_a_plugin_that_allocates_slots(patches):
    from vllm.v1.core.kv_cache_manager import KVCacheManager

    allocate = KVCacheManager.allocate_slots
    patches.setattr(KVCacheManager, "allocate_slots", lambda *args, **kw: allocate(*args, **kw))


def start(model, options, change):
    with pytest.MonkeyPatch.context() as patches:
        change(patches)
        with driving(model, options, watched=False) as driver:
            driver.ask([9, 10, 11], tokens=1)
            return driver.status


def status_of(host, change, environment):
    arguments = host.model("dense"), host.engine_defaults, change
    return host.run(start, *arguments, environment=environment)


@pytest.mark.parametrize(
    ("change", "environment", "verify", "words"),
    [
        (with_no_change, NO_BACKGROUND, "on", "with no background check, because KVSCRUB_SCRUB_"),
        (with_no_change, UNVERIFIED, "off", "off, because KVSCRUB_VERIFY is off"),
        (with_no_change, TORCH, "background", "in the background alone, because this back end"),
        (with_no_change, TORCH | VERIFY, "on", "on; they cover 2 of 2 layers"),
        (with_no_change, TORCH | NO_BACKGROUND, "off", "and KVSCRUB_SCRUB_PERIOD is off"),
        (with_a_read_that_gives_one_checksum, {"KVSCRUB_STRICT": "on"}, "off", "its self-test"),
        (with_a_plugin_that_allocates_slots, {}, "off", "the package tests has replaced"),
    ],
)
def test_status_and_the_start_up_line_say_what_is_on(cpu_host, change, environment, verify, words):
    status = status_of(cpu_host, change, environment)
    assert (status["verify"], status["protected"]) == (verify, True)
    assert status["settings"]["verify"] == verify
    assert verify != "off" or status["settings"]["scrub_period"] == "off"
    assert bool(status["verified_blocks"]) == bool(status["corrupt_blocks"]) == (verify != "off")
    assert words in status["details"]["checksums"]
    assert f"Checksums are {status['details']['checksums']}." in cpu_host.last_log


@pytest.mark.parametrize("setting", [VERIFY, {"KVSCRUB_SCRUB_PERIOD": "1m"}])
def test_a_value_that_cannot_work_stops_start_up(cpu_host, setting):
    with pytest.raises(HostError, match=rf"{min(setting)}\S* cannot work in this engine: the pack"):
        status_of(cpu_host, with_a_plugin_that_allocates_slots, setting)
