"""Where keys and salts come from, and that no wrong call repeats one."""

import os
import pty
import subprocess
import sys

import pytest

from tests.commands.fleet.answers import FORGETS


@pytest.fixture
def server(start_server):
    return start_server(FORGETS)


@pytest.mark.parametrize("form", ["{}", "{}\n", "{}\r\n", "\ufeff{}\r\n\r\n", "\n{}\n \n"])
def test_files_as_editors_save_them(server, kvscrub, tmp_path, form):
    flags = []
    for name, secret in [("api-key", "k1"), ("admin-key", "k 2"), ("salt", "sé l")]:
        (tmp_path / name).write_bytes(form.format(secret).encode())
        flags += [f"--{name}-file", tmp_path / name]
    assert kvscrub("forget", server.address, *flags, "--reason", "ticket 7", "--abort")[0] == 0
    ((headers, body),) = server.received
    assert (headers["Authorization"], headers["X-Kvscrub-Key"]) == ("Bearer k1", "k 2")
    assert body == {"cache_salt": "sé l", "abort": True, "reason": "ticket 7"}


def test_a_salt_from_a_variable_and_a_key_from_standard_input(server, kvscrub, monkeypatch):
    monkeypatch.setenv("TENANT", '"acme" \n')
    flags = ["--salt-env", "TENANT", "--admin-key-file", "-"]
    status, _, errors = kvscrub("forget", server.address, *flags, stdin=b"'piped'\n")
    ((headers, body),) = server.received
    assert (status, headers["X-Kvscrub-Key"], body["cache_salt"]) == (0, "piped", '"acme" ')
    assert "a space or a quote, which is kept" in errors


@pytest.mark.parametrize(
    ("flags", "stdin", "cause"),
    [
        ("", b"\n", "there is no salt in standard input"),
        ("", b"s3cret\ns3cret2\n", "has 2 lines"),
        ("", "s3cret".encode("utf-16"), "not UTF-8"),
        ("", "s3cret".encode("utf-16-le"), "not UTF-8"),
        pytest.param("", b"s3cret" * 20000, "more than 64 KiB", id="large"),
        ("--salt s3cret", b"", "never taken from the command line"),
        ("--cache-salt=s3cret", b"", "never taken from the command line"),
        ("--admin-key s3cret", b"", "never taken from the command line"),
        ("-ks3cret", b"", "never taken from the command line"),
        ("--tenant s3cret", b"", "forget does not take --tenant"),
        ("--salt-file s3cret", b"", "No such file"),
        ("--salt-env s3cret", b"", "there is no salt in --salt-env's variable"),
        ("--api-key-file -", b"s3cret", "only one of"),
        ("--reason for-s3cret", b"s3cret", "keep the salt out"),
        pytest.param(f"--reason {'x' * 257}", b"s3cret", "at most 256", id="reason"),
    ],
)
def test_a_wrong_call_sends_nothing(server, kvscrub, flags, stdin, cause):
    status, output, errors = kvscrub("forget", server.address, *flags.split(), stdin=stdin)
    assert (status, output, server.asked) == (2, "", [])
    assert cause in errors
    assert "s3cret" not in errors


@pytest.mark.parametrize(("key", "cause"), [("", "KVSCRUB_ADMIN_KEY"), ("a\nb", "printable")])
def test_the_admin_key_must_be_there_and_fit_a_header(server, kvscrub, monkeypatch, key, cause):
    monkeypatch.setenv("KVSCRUB_ADMIN_KEY", key)
    status, _, errors = kvscrub("reset", server.address)
    assert (status, cause in errors, server.asked) == (2, True, [])


def test_a_terminal_does_not_echo_the_salt(server):
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "kvscrub", "forget", server.address]
    streams = dict.fromkeys(["stdin", "stdout", "stderr"], theirs)
    with subprocess.Popen(command, start_new_session=True, **streams) as process:
        os.close(theirs)
        shown = b""
        while b"not shown): " not in shown:
            shown += os.read(ours, 4096)
        os.write(ours, b"s3cret\n")
        while b"Result" not in shown:
            shown += os.read(ours, 4096)
    os.close(ours)
    assert (process.returncode, server.received[0][1]["cache_salt"]) == (0, "s3cret")
    assert b"s3cret" not in shown
