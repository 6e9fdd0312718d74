"""`kvscrub conformance`. That a sound vendor passes all of it is in `tests/commands/report`."""

import json
import subprocess
import sys

import pytest

from kvscrub.commands.cli import main
from tests.vendors.packages import write_vendor

FAULTY = """
from kvscrub_acme.zeroer import AcmeZeroer

class MissesAByte(AcmeZeroer):
    def _ranges_of(self, block_id):
        *whole, (address, length) = super()._ranges_of(block_id)
        return [*whole, (address, length - 1)]

class ClearsANeighbour(AcmeZeroer):
    def _zero_blocks(self, ids):
        super()._zero_blocks([*ids, (max(ids) + 1) % self.num_blocks])

VENDOR = Vendor(
    device_type="cpu",
    backends=(
        Backend("misses", lambda device: None, lambda: MissesAByte),
        Backend("overruns", lambda device: None, lambda: ClearsANeighbour),
        Backend("absent", lambda device: "it needs another chip", lambda: None),
    ),
    choose=lambda device: Choice("overruns", "it is faster"),
)
"""
SOME_TESTS = "dense_layers and (writes_exactly or a_zeroer_clears) or loses_exactly and 0"


def test_it_fails_a_back_end_that_misses_a_byte_or_clears_a_neighbour(
    installed_environment, wheel_environment, example_vendor, tmp_path
):
    write_vendor(tmp_path / "site", "faulty", FAULTY)
    # Neither the project in the current directory nor the user's options reach the suite.
    (tmp_path / "pytest.ini").write_text("[pytest]\naddopts = --no-such-option")
    environment = installed_environment(tmp_path / "site", example_vendor)
    finished = subprocess.run(
        [wheel_environment / "bin/kvscrub", "conformance", "--json", "-k", SOME_TESTS],
        env=environment | {"PYTEST_ADDOPTS": "--collect-only"},
        cwd=tmp_path,
        stdout=subprocess.PIPE,
    )
    results = json.loads(finished.stdout)

    assert finished.returncode == 1
    assert (results["device"], results["backends"]) == ("cpu", ["overruns", "misses", "torch"])
    assert results["passed"] == 3
    for backend in ("misses", "overruns"):
        failures = [each for each in results["failures"] if backend in each["test"]]
        assert len(failures) == results["passed"]
        assert all("Mismatched elements" in failure["message"] for failure in failures)


@pytest.mark.parametrize("device", ["gpu", "cuda:99", ""])
def test_a_device_that_is_not_there_is_refused(capsys, device):
    assert main(["conformance", "--device", device]) == 2
    assert f"cannot use the device {device!r}: " in capsys.readouterr().err


@pytest.mark.parametrize("command", ["conformance", "report"])
def test_without_pytest_it_says_so_before_it_imports_torch(tmp_path, command):
    program = "import sys; sys.modules.update(pytest=None, torch=None); import kvscrub.__main__"
    finished = subprocess.run(
        [sys.executable, "-c", program, command], cwd=tmp_path, capture_output=True, text=True
    )
    assert finished.returncode == 2
    assert "need pytest; run `pip install pytest`" in finished.stderr
    assert not list(tmp_path.iterdir())
