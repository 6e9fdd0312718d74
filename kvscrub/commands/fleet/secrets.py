"""Keys and salts, from the environment, a file or standard input.

No error repeats a file's or a variable's name, since the secret itself may have been typed there.
"""

import getpass
import os
import sys
from contextlib import nullcontext

from kvscrub.adapters.errors import InvalidValueError
from kvscrub.commands.client.http import API_KEY, checked_key, read_api_key
from kvscrub.plugin.settings import ADMIN_KEY, clean_admin_key

STDIN = "-"
_MOST_KIB = 64


def api_key_from(file: str | None) -> str:
    if file is None:
        return read_api_key()
    return checked_key(_read_line(file, "API key").strip(), f"the file for {API_KEY}")


def admin_key_from(file: str | None) -> str:
    typed = os.environ.get(ADMIN_KEY, "") if file is None else _read_line(file, "admin key")
    key = os.fsdecode(clean_admin_key(typed))
    if not key:
        raise InvalidValueError(
            f"put the servers' admin key in {ADMIN_KEY}, or give --admin-key-file"
        )
    if not key.isprintable():
        raise InvalidValueError("the admin key must hold only printable characters")
    return key


def salt_from(file: str | None, variable: str | None) -> str | None:
    if variable is not None:
        salt = _only_line(
            os.environb.get(os.fsencode(variable), b""), "salt", "--salt-env's variable"
        )
    elif file is not None:
        salt = _read_line(file, "salt")
    else:
        return None
    # Either can be part of a real salt, so neither is removed.
    if salt != salt.strip().strip("\"'"):
        print(
            "kvscrub: the salt starts or ends with a space or a quote, which is kept",
            file=sys.stderr,
        )
    return salt


def _read_line(file: str, what: str) -> str:
    source = "standard input" if file == STDIN else f"the file for the {what}"
    try:
        if file != STDIN or not sys.stdin.isatty():
            path = os.path.expanduser(file)
            with nullcontext(sys.stdin.buffer) if file == STDIN else open(path, "rb") as stream:
                data = stream.read(_MOST_KIB * 1024 + 1)
        else:
            data = os.fsencode(getpass.getpass(f"Type the {what} (it is not shown): "))
    except EOFError:
        data = b""
    except OSError as error:
        raise InvalidValueError(f"cannot read {source}: {error.strerror}") from None
    return _only_line(data, what, source)


def _only_line(data: bytes, what: str, source: str) -> str:
    if len(data) > _MOST_KIB * 1024:
        raise InvalidValueError(f"{source} has more than {_MOST_KIB} KiB")
    try:
        text = data.decode("utf-8-sig")
    except UnicodeError:
        text = None
    # UTF-16 without a byte order mark is valid UTF-8, but has NULs.
    if text is None or "\0" in text:
        raise InvalidValueError(f"{source} is not UTF-8 text")
    lines = [line for line in text.replace("\r", "\n").split("\n") if line.strip()]
    if not lines:
        raise InvalidValueError(f"there is no {what} in {source}")
    if len(lines) > 1:
        raise InvalidValueError(f"{source} has {len(lines)} lines; give one {what} for each call")
    return lines[0]
