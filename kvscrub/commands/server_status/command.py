"""Asks the status route, or else the metrics, and prints the result."""

import base64
import functools
import json
import os

from kvscrub.adapters.errors import InvalidValueError, KVScrubError
from kvscrub.commands.server_status.address import Address, parse_address
from kvscrub.commands.server_status.answers import parse_metrics, parse_status
from kvscrub.commands.server_status.fetch import FetchError, fetch
from kvscrub.commands.server_status.report import Report, render

_API_KEY = "VLLM_API_KEY"
_ROUTE, _METRICS = "/v1/kvscrub/status", "/metrics"


def run_status(typed_url: str, as_json: bool) -> int:
    report = _ask(parse_address(typed_url), _read_key())
    print(json.dumps(report, indent=2) if as_json else render(report))
    return 0 if report["protected"] else 1


def _read_key() -> str:
    key = os.environ.get(_API_KEY, "").strip()
    # http.client's own error for such a header would quote the key.
    if not (key.isascii() and key.isprintable()):
        raise InvalidValueError(f"{_API_KEY} must hold only printable ASCII characters")
    return key


def _ask(address: Address, key: str) -> Report:
    basic = f"Basic {base64.b64encode(address.login).decode()}" if address.login else None
    password = os.fsdecode(address.login.partition(b":")[2])
    parse = functools.partial(parse_status, secrets=[key, password])
    because = None
    try:
        workers = fetch(address.url + _ROUTE, f"Bearer {key}" if key else basic, parse)
    except FetchError as route_error:
        because = _explain(route_error, key)
        try:
            workers = fetch(address.url + _METRICS, basic, parse_metrics)
        except FetchError as error:
            raise KVScrubError(
                f"cannot get the status of {address.url}\n"
                f"  {_ROUTE}: {because}\n  {_METRICS}: {error}"
            ) from None
    return Report(
        url=address.url,
        source="metrics" if because else "routes",
        routes_not_used_because=because,
        protected=bool(workers) and all(worker["protected"] for worker in workers),
        workers=workers,
    )


def _explain(error: FetchError, key: str) -> str:
    if error.http_status in (401, 403):
        return f"{error}, {_API_KEY} {'was refused' if key else 'is not set'}"
    if error.http_status == 404:
        return f"{error}, kvscrub's routes are not on at this URL"
    return str(error)
