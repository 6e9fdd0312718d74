"""The commands' one HTTP client.

    async with Client(parse_address("localhost:8000"), read_api_key()) as client:
        models = await client.json("GET", "/v1/models", seconds=5)

Every request is limited in time and size, and none follows a redirect, which could carry a key or
a salt to another host. Cancelling a request closes its connection, and vLLM then aborts it.
"""

import asyncio
import base64
import json
import os
import re
import ssl
from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import asynccontextmanager, suppress
from typing import Any

import aiohttp
from yarl import URL

from kvscrub.adapters.errors import InvalidValueError, KVScrubError
from kvscrub.commands.client.address import Address

API_KEY = "VLLM_API_KEY"
_MOST_MIB = 32
_MOST_DETAIL = 1000


class RequestError(KVScrubError):
    """There is no usable answer. The message quotes nothing that the server sent."""

    def __init__(self, reason: str, http_status: int | None = None, detail: str = "") -> None:
        super().__init__(reason)
        self.http_status = http_status
        self.detail = detail
        """The server's own explanation, without secrets. Escape it before it is printed."""


def read_api_key() -> str:
    return checked_key(os.environ.get(API_KEY, "").strip(), API_KEY)


def checked_key(key: str, source: str) -> str:
    if not (key.isascii() and key.isprintable()):
        raise InvalidValueError(f"{source} must hold only printable ASCII characters")
    return key


class Client:
    """Talks to one server. `secrets` are hidden in its errors, as the key and the password are."""

    def __init__(self, address: Address, api_key: str = "", secrets: Iterable[str] = ()) -> None:
        self.address = address
        self.api_key = api_key
        password = os.fsdecode(address.login.partition(b":")[2])
        self._secrets = sorted(filter(None, [api_key, password, *secrets]), key=len, reverse=True)

    async def __aenter__(self) -> "Client":
        # Callers limit their own concurrency. A cookie could tie them to one of a router's servers.
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0), cookie_jar=aiohttp.DummyCookieJar()
        )
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    async def json(self, method: str, path: str, body: object = None, **options: Any) -> Any:
        """Return the decoded body of a 200 answer. It takes the options of `open`."""
        answer = await self.read(method, path, body, **options)
        try:
            return json.loads(answer)
        except (ValueError, RecursionError):
            raise RequestError("the answer is not JSON") from None

    async def read(self, method: str, path: str, body: object = None, **options: Any) -> bytes:
        """Return the body of a 200 answer. It takes the options of `open`."""
        async with self.open(method, path, body, **options) as response:
            return await _read_all(response)

    @asynccontextmanager
    async def open(
        self,
        method: str,
        path: str,
        body: object = None,
        *,
        seconds: float,
        headers: Mapping[str, str] | None = None,
        send_key: bool = True,
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """Send `body` as JSON, and yield a 200 answer to stream from, or raise `RequestError`.

        `seconds` limits the whole exchange. Leaving before the answer's end closes the connection.
        """
        url = URL(self.address.url + path, encoded=True)
        headers = {**self._authorization(send_key), **(headers or {})}
        tls_name = None
        if self.address.ip:
            headers["Host"] = url.raw_authority
            tls_name = url.raw_host if url.scheme == "https" else None
            url = url.with_host(self.address.ip)
        try:
            async with self._session.request(
                method,
                url,
                json=body,
                headers=headers,
                server_hostname=tls_name,
                proxy=self.address.proxy(),
                allow_redirects=False,
                timeout=aiohttp.ClientTimeout(total=seconds),
            ) as response:
                if (status := response.status) != 200:
                    note = ", a redirect, which is not followed" if 300 <= status < 400 else ""
                    raise RequestError(f"HTTP {status}{note}", status, await self._detail(response))
                yield response
        except asyncio.TimeoutError:
            raise RequestError(f"no complete answer in {seconds:.3g} s") from None
        except (aiohttp.ClientError, UnicodeError) as error:
            raise RequestError(_reason(error)) from None

    def without_secrets(self, value: Any) -> Any:
        """Replace the secrets in every string of a JSON value, in case the server repeats one."""
        match value:
            case str():
                for secret in self._secrets:
                    # Whole words only, or a short secret would garble every receipt.
                    value = re.sub(rf"(?<!\w){re.escape(secret)}(?!\w)", "***", value)
            case list():
                return [self.without_secrets(item) for item in value]
            case dict():
                return {name: self.without_secrets(item) for name, item in value.items()}
        return value

    def _authorization(self, send_key: bool) -> dict[str, str]:
        if self.api_key and send_key:
            return {"Authorization": f"Bearer {self.api_key}"}
        if self.address.login:
            return {"Authorization": f"Basic {base64.b64encode(self.address.login).decode()}"}
        return {}

    async def _detail(self, response: aiohttp.ClientResponse) -> str:
        with suppress(ValueError, RecursionError, RequestError):
            match json.loads(await _read_all(response)):
                case (
                    {"error": {"message": str(text)}}
                    | {"error": str(text)}
                    | {"detail": str(text)}
                    | {"message": str(text)}
                ):
                    return str(self.without_secrets(text))[:_MOST_DETAIL]
        return ""


async def _read_all(response: aiohttp.ClientResponse) -> bytes:
    body = bytearray()
    async for chunk in response.content.iter_any():
        body += chunk
        if len(body) > _MOST_MIB * 2**20:
            raise RequestError(f"the answer is larger than {_MOST_MIB} MiB")
    return bytes(body)


def _reason(error: Exception) -> str:
    """aiohttp's own messages can quote the server's bytes, or a proxy's password."""
    match error:
        case aiohttp.ClientConnectorCertificateError(
            certificate_error=ssl.SSLCertVerificationError(verify_message=message)
        ):
            return f"the TLS certificate is not trusted: {message}"
        case aiohttp.ClientSSLError():
            return "the TLS handshake failed; if the server has no TLS, use http://"
        case aiohttp.ClientConnectorDNSError():
            return f"cannot resolve {error.host}: {error.strerror}"
        case aiohttp.ClientProxyConnectionError():
            return "cannot connect to the proxy that the environment names"
        case aiohttp.ClientHttpProxyError():
            return f"the proxy answered HTTP {error.status}"
        case OSError(errno=int(number)):
            return os.strerror(number)
        case OSError():
            return "cannot connect to any of the name's addresses"
        case aiohttp.ServerDisconnectedError():
            return "the server closed the connection without an answer"
        case aiohttp.InvalidURL() | UnicodeError():
            return "the host's name, or the proxy's URL, is not valid"
    return "the answer is not complete, valid HTTP"
