"""A server's address, from a URL as a person types it."""

import os
import re
from dataclasses import dataclass, field
from urllib.parse import quote, unquote_to_bytes, urlsplit
from urllib.request import getproxies, proxy_bypass

from kvscrub.adapters.errors import InvalidValueError

# A number alone is a port with no host, but the resolver would take it for an IP address.
_HOST_AND_PORT = re.compile(r"(?!\d+$)([\w.-]+|\[[\da-fA-F:.]+\])(:\d+)?", re.ASCII)
# Only known endings, because a proxy's prefix can contain /v1 too.
_ENDPOINT = re.compile(
    r"/(metrics|(kvscrub/)?health|v1(/models|(/chat)?/completions|/kvscrub(/status)?)?)$"
)
# It does not repeat the URL, in which a password could be anywhere.
_INVALID = (
    "the URL is not valid; give [http[s]://][USER:PASSWORD@]HOST[:PORT][/PREFIX], such as "
    "localhost:8000, and percent-encode punctuation in a password and any @ in the prefix"
)


@dataclass(frozen=True)
class Address:
    url: str
    """What comes before vLLM's own paths. It has no user name or password."""
    login: bytes = field(repr=False)
    """`user:password`, or empty."""
    ip: str | None = None
    """Which of the name's addresses to call, if that matters."""

    def proxy(self) -> str | None:
        """The proxy that the environment gives for the URL's name, whatever `ip` is."""
        parts = urlsplit(self.url)
        proxy = getproxies().get(parts.scheme)
        if not proxy or proxy_bypass(parts.netloc):
            return None
        scheme, separator, _ = proxy.partition("://")
        if separator and scheme.lower() not in ("http", "https"):
            raise InvalidValueError(
                f"{parts.scheme}_proxy names a {scheme} proxy, but only HTTP proxies work; "
                "unset it, or add the server to no_proxy"
            )
        return proxy if separator else f"http://{proxy}"


def parse_address(typed: str) -> Address:
    typed = typed.strip()
    try:
        parts = urlsplit(typed if "://" in typed else f"http://{typed}")
        host = parts.netloc.rpartition("@")[2]
        is_valid = (
            parts.scheme in ("http", "https")
            and _HOST_AND_PORT.fullmatch(host)
            and parts.port != 0
            # A later @ can mean that the "host" is the start of a user name and password.
            and "@" not in parts.path + parts.query + parts.fragment
        )
    except ValueError:
        is_valid = False
    if not is_valid:
        raise InvalidValueError(_INVALID)
    prefix = _ENDPOINT.sub("", parts.path.rstrip("/")).rstrip("/")
    login = "" if parts.username is None else f"{parts.username}:{parts.password or ''}"
    return Address(
        url=f"{parts.scheme}://{host}{quote(os.fsencode(prefix), safe='/%:')}",
        login=unquote_to_bytes(os.fsencode(login)),
    )
