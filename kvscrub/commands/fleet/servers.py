"""From the URLs that were typed to the servers to call.

A name stands for all its addresses, as a Kubernetes headless service stands for its pods. A name
with as many IPv6 as IPv4 addresses lists each server twice, as `localhost` does, so one family is
used. Two names with one address stay two servers, because a proxy can route by the name.
"""

import asyncio
import re
import socket
from collections.abc import Sequence
from dataclasses import dataclass, replace
from ipaddress import ip_address
from urllib.parse import urlsplit

from kvscrub.adapters.errors import InvalidValueError
from kvscrub.commands.client.address import Address, parse_address

MOST_SERVERS = 1000
"""Each takes one connection, and a process may usually have 1,024 open files."""
_LOOKUP_SECONDS = 10
_CONNECT_SECONDS = 2


@dataclass(frozen=True)
class Server:
    address: Address
    lookup_error: str | None = None
    """If the name's addresses are unknown, a call could reach only one of its servers."""


def parse_urls(arguments: Sequence[str]) -> list[Address]:
    """An argument can be a list, with commas or line ends between, unless it has a password."""
    urls = [
        url
        for argument in arguments
        for url in (
            [argument] if "@" in argument else re.split(r"[,\n]\s*", argument.strip(", \n"))
        )
    ]
    _check_count(len(urls))
    addresses = []
    for number, url in enumerate(urls, 1):
        try:
            addresses.append(parse_address(url))
        except InvalidValueError as error:
            which = f"URL {number} of {len(urls)}: " if len(urls) > 1 else ""
            raise InvalidValueError(f"{which}{error}") from None
    return addresses


async def find_servers(addresses: Sequence[Address]) -> list[Server]:
    """Return each server once, in the order of the URLs."""
    by_place: dict[tuple[str, str, int, str], Address] = {}
    for address in addresses:
        by_place.setdefault(_place(address), address)
    found = await asyncio.gather(*map(_look_up, by_place.values()))
    named_ips = {
        (scheme, ip, port, prefix)
        for (scheme, host, port, prefix), (ips, _) in zip(by_place, found, strict=True)
        for ip in ips
        if ip != host
    }
    servers = [
        server
        for place, (_, some) in zip(by_place, found, strict=True)
        if place not in named_ips
        for server in some
    ]
    _check_count(len(servers))
    return servers


def _check_count(count: int) -> None:
    if count > MOST_SERVERS:
        raise InvalidValueError(
            f"that is {count:,} servers, and one call takes at most {MOST_SERVERS:,}"
        )


def _place(address: Address) -> tuple[str, str, int, str]:
    parts = urlsplit(address.url)
    port = parts.port or (443 if parts.scheme == "https" else 80)
    return parts.scheme, parts.hostname or "", port, parts.path


async def _look_up(address: Address) -> tuple[list[str], list[Server]]:
    """Return the IP addresses that the URL's servers will be called at, and those servers."""
    _, host, port, _ = _place(address)
    has_proxy = address.proxy() is not None
    lookup = asyncio.get_running_loop().getaddrinfo(host, port, type=socket.SOCK_STREAM)
    try:
        records = await asyncio.wait_for(lookup, _LOOKUP_SECONDS)
    except (OSError, UnicodeError, asyncio.TimeoutError) as error:
        is_unknown = isinstance(error, socket.gaierror)
        if has_proxy and is_unknown:
            return [], [Server(address)]
        cause = f": {error.args[-1]}" if is_unknown else ""
        return [], [Server(address, f"cannot resolve {host}{cause}")]

    ips = {ip_address(record[4][0]) for record in records}
    v4, v6 = ([str(ip) for ip in sorted(i for i in ips if i.version == n)] for n in (4, 6))
    chosen = v4 + v6
    if max(len(v4), len(v6)) == 1:
        # The client tries both families by itself.
        return chosen, [Server(address)]
    if len(v4) == len(v6):
        chosen = v4 if has_proxy else await _family_that_listens(v4, v6, port)
    return chosen, [Server(replace(address, ip=ip)) for ip in chosen]


async def _family_that_listens(v4: list[str], v6: list[str], port: int) -> list[str]:
    for family in (v4, v6):
        if any(await asyncio.gather(*(_listens(ip, port) for ip in family))):
            return family
    return v4


async def _listens(ip: str, port: int) -> bool:
    try:
        _, writer = await asyncio.wait_for(asyncio.open_connection(ip, port), _CONNECT_SECONDS)
    except (OSError, asyncio.TimeoutError):
        return False
    writer.close()
    return True
