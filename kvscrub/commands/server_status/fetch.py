"""One HTTP request, limited in time and size."""

import threading
from collections.abc import Callable
from concurrent import futures
from http.client import HTTPException, IncompleteRead
from typing import TypeVar
from urllib import request
from urllib.error import URLError

from kvscrub.adapters.errors import KVScrubError

T = TypeVar("T")

_SECONDS = 5.0
_MOST_MIB = 32
_HANDLERS = request.ProxyHandler, request.HTTPHandler, request.HTTPSHandler, request.UnknownHandler


class FetchError(KVScrubError):
    """There is no usable answer. The message quotes nothing that the server sent."""

    def __init__(self, reason: str, http_status: int | None = None) -> None:
        super().__init__(reason)
        self.http_status = http_status


def fetch(url: str, authorization: str | None, parse: Callable[[bytes], T]) -> T:
    """Return the parsed body of a 200 answer, or raise `FetchError`."""
    result: futures.Future[T] = futures.Future()

    def run() -> None:
        try:
            result.set_result(parse(_get(url, authorization)))
        except Exception as error:
            result.set_exception(error)

    # A socket's timeout limits neither a name look-up nor a server that keeps sending slowly.
    threading.Thread(target=run, daemon=True).start()
    try:
        return result.result(_SECONDS)
    except futures.TimeoutError:
        raise FetchError(f"no complete answer in {_SECONDS:g} s") from None


def _get(url: str, authorization: str | None) -> bytes:
    # urllib's default opener follows redirects, and sends the Authorization header along.
    opener = request.OpenerDirector()
    for handler in _HANDLERS:
        opener.add_handler(handler())
    headers = {"Authorization": authorization} if authorization else {}
    try:
        with opener.open(request.Request(url, headers=headers)) as response:
            if (status := response.status) != 200:
                note = ", a redirect, which is not followed" if 300 <= status < 400 else ""
                raise FetchError(f"HTTP {status}{note}", status)
            body: bytes = response.read(_MOST_MIB * 2**20 + 1)
            if len(body) > _MOST_MIB * 2**20:
                raise FetchError(f"the answer is larger than {_MOST_MIB} MiB")
            # A read with a size does not raise if the body ends before its stated length.
            if response.length:
                raise IncompleteRead(body)
            return body
    except URLError as error:
        raise FetchError(str(error.reason)) from None
    except (OSError, UnicodeError) as error:
        raise FetchError(str(error)) from None
    except HTTPException:
        raise FetchError("the answer is not complete, valid HTTP") from None
