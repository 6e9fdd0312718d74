import subprocess
import sys
from importlib import metadata


def test_the_version_is_printed_without_importing_torch():
    program = "import sys; sys.modules['torch'] = None; import kvscrub.__main__"
    printed = subprocess.check_output([sys.executable, "-c", program, "--version"], text=True)
    assert printed == f"kvscrub {metadata.version('kvscrub')}\n"
