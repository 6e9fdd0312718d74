"""Asks the status route, or else the metrics, and prints the result."""

import asyncio
import json

from kvscrub.adapters.errors import KVScrubError
from kvscrub.commands.client.address import Address, parse_address
from kvscrub.commands.client.http import API_KEY, Client, RequestError, read_api_key
from kvscrub.commands.server_status.answers import parse_metrics, parse_status
from kvscrub.commands.server_status.report import Report, render

_ROUTE, _METRICS = "/v1/kvscrub/status", "/metrics"


def run_status(typed_url: str, as_json: bool) -> int:
    report = asyncio.run(_connect(parse_address(typed_url), read_api_key()))
    print(json.dumps(report, indent=2) if as_json else render(report))
    return 0 if report["protected"] else 1


async def _connect(address: Address, key: str) -> Report:
    async with Client(address, key) as client:
        return await _ask(client, address, key)


async def _ask(client: Client, address: Address, key: str) -> Report:
    because = None
    try:
        workers = parse_status(client.without_secrets(await client.json("GET", _ROUTE, seconds=5)))
    except RequestError as route_error:
        because = _explain(route_error, key)
        try:
            workers = parse_metrics(await client.read("GET", _METRICS, seconds=5, send_key=False))
        except RequestError as error:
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


def _explain(error: RequestError, key: str) -> str:
    if error.http_status in (401, 403):
        return f"{error}, {API_KEY} {'was refused' if key else 'is not set'}"
    if error.http_status == 404:
        return f"{error}, kvscrub's routes are not on at this URL"
    return str(error)
