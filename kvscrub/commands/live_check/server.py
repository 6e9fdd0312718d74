"""The deployment under test: the requests that it gets, and what it replies."""

import asyncio
import re
import secrets
import time
from collections.abc import Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass
from typing import Any, Literal

from tqdm import tqdm

from kvscrub.adapters.errors import InvalidValueError
from kvscrub.commands.client.http import Client, RequestError
from kvscrub.commands.live_check.answers import Answer, NotFiniteError, read_answer

PATH = "/v1/completions"
SALT_PREFIX = "kvscrub-check-"
ANSWER_TOKENS = 4
_PATIENCE_SECONDS = 300
_MODELS_SECONDS = 30
# The most that OpenAI's API allows.
_LIKELIEST = 5
_NAN_IN_JSON = re.compile(r"(?i)out of range float|\bnan\b")
_WORDS = (
    "The old man and a young girl walk down to the river at night with two black dogs while their "
    "friends sleep in one small house near green fields where seven horses eat fresh grass under "
    "tall trees because summer rain makes every road too wet for heavy trucks that carry coal "
    "iron wood milk bread salt paper glass from northern towns into our city so people there "
    "must wait three more days before they can buy food build schools paint doors write letters "
    "play music read books count money open shops or visit family across blue water by ship"
)
NUM_TEXTS = 4
# Every vocabulary has these, and an id past its end can stop an engine that has no tokenizer.
_SAFE_TOKENS = range(16, 128)


@dataclass(frozen=True)
class Request:
    prompt: list[int]
    salt: str | None = None
    """Without one, the request is cold: it gets a salt that nothing else has had."""
    tokens: int = ANSWER_TOKENS
    abort: Literal["at once", "after a token", "after the others"] | None = None


@dataclass(frozen=True)
class Reply:
    request: Request
    seconds: float
    answer: Answer = ()
    cached_tokens: int = 0
    """Also 0 if the server does not say."""
    failure: Literal["nan", "error"] | None = None


@dataclass(frozen=True)
class Model:
    name: str
    context: int | None


async def find_model(client: Client, wanted: str | None) -> Model:
    try:
        listing = await client.json("GET", "/v1/models", seconds=_MODELS_SECONDS)
    except RequestError as error:
        # Many proxies for prefill and decode forward only completions.
        if error.http_status not in (404, 405):
            raise
        listing = None
    match listing:
        case {"data": [*entries]}:
            cards = {
                c["id"]: c for c in entries if isinstance(c, dict) and type(c.get("id")) is str
            }
        case _:
            cards = {}
    if wanted is None:
        # One model can have several names, and its adapters are listed too.
        bases = {str(c.get("root") or n): n for n, c in cards.items() if not c.get("parent")}
        if len(bases) != 1:
            listed = ", ".join(map(ascii, list(cards)[:20])) or "no model"
            raise InvalidValueError(f"give --model, because /v1/models lists {listed}")
        (wanted,) = bases.values()
    card = cards.get(wanted, {})
    context = card.get("max_model_len") or cards.get(str(card.get("parent")), {}).get(
        "max_model_len"
    )
    return Model(wanted, context if isinstance(context, int) else None)


def body_of(request: Request, model: str) -> dict[str, Any]:
    """The request's JSON. That of a cold one has no salt yet."""
    return {
        "model": model,
        "prompt": request.prompt,
        "cache_salt": request.salt,
        "max_tokens": request.tokens,
        "temperature": 0,
        "logprobs": _LIKELIEST,
        "ignore_eos": True,
        "return_tokens_as_token_ids": True,
        "stream": request.abort is not None,
    }


class Server:
    """Raises `RequestError` when the server refuses, so that no load follows a 429 or a 503."""

    def __init__(self, client: Client, model: str, concurrency: int, progress: tqdm) -> None:
        self._client, self._model, self._progress = client, model, progress
        self.concurrency = concurrency
        self.num_requests = self.num_prompt_tokens = 0

    def expect(self, num_requests: int) -> None:
        """Lengthen the progress bar for requests that not every run needs."""
        self._progress.total += num_requests

    async def find_tokens(self) -> list[int]:
        """Ids that are safe in a prompt. The first is what a text begins with, such as BOS.

        A model's own words, unlike its special or unused tokens, give answers that depend on the
        prompt and not on rounding.
        """
        tokens: list[int] = []
        words = _WORDS.split()
        # In parts, so that none is longer than the shortest `--max-prompt-tokens`.
        for part in range(NUM_TEXTS):
            text = {"prompt": " ".join(words[part::NUM_TEXTS]), "return_token_ids": True}
            body = self._body(Request([], tokens=1)) | text
            try:
                completion = await self._client.json("POST", PATH, body, seconds=_PATIENCE_SECONDS)
            except RequestError as error:
                if error.http_status not in (400, 422, 500):
                    raise
                break
            match completion:
                case {"choices": [{"prompt_token_ids": [*ids]}]}:
                    tokens += [one for one in ids if isinstance(one, int)]
                    self.num_prompt_tokens += len(ids)
        tokens = list(dict.fromkeys(tokens))
        return tokens if len(tokens) >= 16 else list(_SAFE_TOKENS)

    async def send(self, requests: Sequence[Request]) -> list[Reply]:
        """Send them together, as far as the concurrency allows."""
        return await self._send_in_batches(requests, self.concurrency)

    async def send_during(self, running: Request, requests: Sequence[Request]) -> list[Reply]:
        """Send them once `running` is decoding, so that they join its batch in the same step."""
        async with AsyncExitStack() as streams:
            first = await self._send(running, streams)
            return [first, *await self._send_in_batches(requests, self.concurrency - 1)]

    async def _send_in_batches(self, requests: Sequence[Request], size: int) -> list[Reply]:
        replies = []
        for start in range(0, len(requests), size):
            batch = map(self._send_and_close, requests[start : start + size])
            for outcome in await asyncio.gather(*batch, return_exceptions=True):
                if isinstance(outcome, BaseException):
                    raise outcome
                replies.append(outcome)
        return replies

    async def _send_and_close(self, request: Request) -> Reply:
        async with AsyncExitStack() as streams:
            return await self._send(request, streams)

    def _body(self, request: Request) -> dict[str, Any]:
        self.num_requests += 1
        self.num_prompt_tokens += len(request.prompt)
        self._progress.update()
        salt = request.salt or SALT_PREFIX + secrets.token_hex(12)
        return body_of(request, self._model) | {"cache_salt": salt}

    async def _send(self, request: Request, streams: AsyncExitStack) -> Reply:
        """A request that is to be aborted runs until `streams` closes its connection."""
        body, start = self._body(request), time.monotonic()
        try:
            if request.abort:
                opening = self._client.open("POST", PATH, body, seconds=_PATIENCE_SECONDS)
                stream = await streams.enter_async_context(opening)
                if request.abort != "at once":
                    await stream.content.readany()
                return Reply(request, time.monotonic() - start)
            completion = await self._client.json("POST", PATH, body, seconds=_PATIENCE_SECONDS)
        except RequestError as error:
            # vLLM fails to write a NaN as JSON, and some releases blame the request for that.
            if error.http_status in (400, 500) and _NAN_IN_JSON.search(error.detail):
                return Reply(request, time.monotonic() - start, failure="nan")
            if error.http_status == 500:
                return Reply(request, time.monotonic() - start, failure="error")
            raise
        return _read_reply(request, time.monotonic() - start, completion)


def _read_reply(request: Request, seconds: float, completion: Any) -> Reply:
    match completion:
        case {"usage": {"prompt_tokens_details": {"cached_tokens": int(cached_tokens)}}}:
            pass
        case _:
            cached_tokens = 0
    match completion:
        # A proxy that has sent its own 200 can only pass an error on in the body.
        case {"error": {"message": str(message)}}:
            return Reply(
                request, seconds, failure="nan" if _NAN_IN_JSON.search(message) else "error"
            )
    try:
        return Reply(
            request, seconds, read_answer(completion["choices"][0]["logprobs"]), cached_tokens
        )
    except NotFiniteError:
        return Reply(request, seconds, (), cached_tokens, "nan")
    except (TypeError, ValueError, LookupError):
        raise RequestError("the answer is not a completion with log-probabilities") from None
