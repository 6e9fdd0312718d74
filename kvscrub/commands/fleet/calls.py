"""Calls every server at once, and retries those that refuse."""

import asyncio
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from kvscrub.commands.client.address import Address
from kvscrub.commands.client.http import API_KEY, Client, RequestError
from kvscrub.commands.fleet.servers import Server, find_servers
from kvscrub.commands.tables import escaped

_REFUSALS = (409, 503)
_FIRST_WAIT_SECONDS = 0.25
_LONGEST_WAIT_SECONDS = 4.0

Answer = dict[str, Any]


@dataclass
class Result:
    """What came of calling one server. It has either an answer or an error."""

    address: Address
    answer: Answer | None = None
    error: str | None = None
    attempts: int = 0

    @property
    def name(self) -> str:
        return self.address.url + (f" ({self.address.ip})" if self.address.ip else "")


class Operation(Protocol):
    """What one of the commands asks of a server, and how it shows the answers."""

    @property
    def secrets(self) -> Sequence[str]: ...

    async def ask(self, client: Client, seconds: float) -> Answer:
        """Raises `RequestError`."""

    def is_ok(self, answer: Answer) -> bool: ...

    def as_json(self, answer: Answer | None) -> dict[str, Any]:
        """This command's keys in a server's entry."""

    def render(self, results: Sequence[Result]) -> str: ...


async def call_all(
    addresses: Sequence[Address], operation: Operation, api_key: str, seconds: float
) -> list[Result]:
    servers = await find_servers(addresses)
    return await asyncio.gather(*(_call(each, operation, api_key, seconds) for each in servers))


async def _call(server: Server, operation: Operation, api_key: str, seconds: float) -> Result:
    result = Result(server.address, error=server.lookup_error)
    if result.error:
        return result
    deadline, wait, refusal = time.monotonic() + seconds, _FIRST_WAIT_SECONDS, None
    async with Client(server.address, api_key, operation.secrets) as client:
        while True:
            result.attempts += 1
            try:
                result.answer = client.without_secrets(await operation.ask(client, seconds))
                return result
            except RequestError as error:
                reason, is_refusal = explain(error, client), error.http_status in _REFUSALS
            except RecursionError:
                reason, is_refusal = "the answer is nested too deeply", False
            # The next attempt needs some time too, and aiohttp takes a timeout of 0 for none.
            seconds = deadline - time.monotonic() - wait
            if not is_refusal or seconds < _FIRST_WAIT_SECONDS:
                earlier = f"; before that, {refusal}" if refusal and not is_refusal else ""
                result.error = reason + earlier
                return result
            if refusal is None:
                note = f"{result.name}: {reason}; retrying for up to {seconds:.0f} s"
                print(f"kvscrub: {escaped(note)}", file=sys.stderr)
            refusal = reason
            await asyncio.sleep(wait)
            wait = min(2 * wait, _LONGEST_WAIT_SECONDS)


def explain(error: RequestError, client: Client) -> str:
    if error.http_status == 404:
        return f"{error}, kvscrub's routes are not on at this URL"
    # kvscrub's own 403 is about the admin key, and says so.
    if error.http_status == 401 or (error.http_status == 403 and not error.detail):
        return f"{error}, {API_KEY} {'was refused' if client.api_key else 'is not set'}"
    return f"{error}, {error.detail}" if error.detail else str(error)
