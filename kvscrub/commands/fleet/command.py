"""Reads the secrets, calls the servers, and prints one table or one JSON document."""

import asyncio
import json
import sys
from argparse import Namespace
from collections.abc import Sequence
from typing import Any

from kvscrub.adapters.errors import InvalidValueError
from kvscrub.commands.fleet.admin import Audit, Forget, Reset
from kvscrub.commands.fleet.calls import Operation, Result, call_all
from kvscrub.commands.fleet.secrets import STDIN, admin_key_from, api_key_from, salt_from
from kvscrub.commands.fleet.servers import parse_urls
from kvscrub.commands.fleet.status import Status
from kvscrub.commands.tables import escaped
from kvscrub.plugin.settings import is_switched_off

_MOST_REASON_CHARACTERS = 256


def run_on_fleet(urls: Sequence[str], options: Namespace) -> int:
    """`options` are those of `cli/fleet.py`. A wrong call raises before anything is sent."""
    addresses = parse_urls(urls)
    if options.command == "forget" and options.salt_file is None and options.salt_env is None:
        options.salt_file = STDIN
    if [file for name, file in vars(options).items() if name.endswith("_file")].count(STDIN) > 1:
        raise InvalidValueError("standard input can give only one of the keys and the salt")
    api_key = api_key_from(options.api_key_file)
    operation = _operation(options)

    results = asyncio.run(call_all(addresses, operation, api_key, options.timeout))
    entries = [_entry(result, operation) for result in results]
    is_ok = all(entry["ok"] for entry in entries)
    if options.json:
        document = {"ok": is_ok, "servers": entries}
        if options.command == "status":
            document = (entries[0] if len(entries) == 1 else {}) | document
            document["protected"] = all(entry["protected"] for entry in entries)
        print(json.dumps(document, indent=2))
        # The document often goes to a file, and a job's log should still name the server.
        for result in results:
            if result.error:
                print(escaped(f"kvscrub: {result.name}: {result.error}"), file=sys.stderr)
    else:
        print(operation.render(results))
    return 0 if is_ok else 1


def _operation(options: Namespace) -> Operation:
    if options.command == "status":
        return Status(needs_protection=not (options.ready and is_switched_off()))
    admin_key = admin_key_from(options.admin_key_file)
    if options.command == "reset":
        return Reset(admin_key, {"abort": options.abort}, options.allow_unreached)
    salt = salt_from(options.salt_file, options.salt_env)
    if options.command == "audit":
        return Audit(admin_key, None if salt is None else {"cache_salt": salt})
    reason = options.reason or ""
    if len(reason) > _MOST_REASON_CHARACTERS:
        raise InvalidValueError(f"--reason takes at most {_MOST_REASON_CHARACTERS} characters")
    if salt and salt in reason:
        raise InvalidValueError("--reason goes into the servers' logs, so keep the salt out of it")
    body = {"cache_salt": salt, "abort": options.abort, "reason": options.reason}
    return Forget(admin_key, body, options.allow_unreached)


def _entry(result: Result, operation: Operation) -> dict[str, Any]:
    return {
        "url": result.address.url,
        "address": result.address.ip,
        "ok": result.answer is not None and operation.is_ok(result.answer),
        "error": result.error,
        "attempts": result.attempts,
        **operation.as_json(result.answer),
    }
