import os
import socket
import subprocess
import sys
from importlib import metadata


def test_the_version_is_printed_without_importing_torch():
    program = "import sys; sys.modules['torch'] = None; import kvscrub.__main__"
    printed = subprocess.check_output([sys.executable, "-c", program, "--version"], text=True)
    assert printed == f"kvscrub {metadata.version('kvscrub')}\n"


def test_a_reader_that_has_left_causes_no_traceback():
    reader, writer = os.pipe()
    os.close(reader)
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        url = f"127.0.0.1:{not_listening.getsockname()[1]}"
        command = [sys.executable, "-m", "kvscrub", "status", url]
        done = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (done.returncode, done.stderr) == (141, b"")
