"""TRL resets the prefix cache after an update, but not a connector's store."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.engines.host import ROOT
from tests.engines.weights import KEEP
from tests.examples import support
from tests.examples.support import ROUNDING, WRONG
from tests.executors.test_executors import ISOLATED

pytestmark = pytest.mark.long

PACKAGES = [
    *["trl==1.21.0", "accelerate==1.16.0", "datasets==5.2.0"],
    *["dill", "multiprocess", "pandas", "pyarrow", "python-dateutil", "xxhash"],
]


@pytest.fixture(scope="module")
def trl(tmp_path_factory):
    """A folder of its own, without the requirements that would replace vLLM's."""
    folder, own_uv = tmp_path_factory.mktemp("trl"), Path(sys.prefix).parent / "uv/bin/uv"
    install = [str(own_uv) if own_uv.exists() else "uv", "pip", "install", "--quiet", "--no-deps"]
    subprocess.run(
        [*install, "--python", sys.executable, "--target", folder, *PACKAGES], check=True
    )
    return folder


@pytest.mark.parametrize("settings", [{}, KEEP], ids=["default", "keep"])
def test_grpo_samples_from_the_present_weights(cpu_host, cpu_environment, trl, tmp_path, settings):
    model = support.with_tokenizer(cpu_host.model("dense"), tmp_path / "model")
    options = cpu_host.engine_defaults | support.with_a_store_that_stays(tmp_path / "store")
    environment = cpu_environment | settings | {"TORCHDYNAMO_DISABLE": "1"}
    environment["PYTHONPATH"] += f"{os.pathsep}{trl}"
    command = [sys.executable, "-m", "tests.plugin.keys.grpo", model, tmp_path, json.dumps(options)]
    status, printed = support.run_to_end([*ISOLATED, *command], environment, cwd=ROOT)
    assert status == 0, printed[-6000:]
    before, after = json.loads(re.search("gaps: (.*)", printed)[1])
    assert before < ROUNDING
    assert after > WRONG if settings else after < ROUNDING
