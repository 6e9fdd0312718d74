"""A router in front of real servers, with the habits that real ones have."""

import asyncio
import itertools
import threading
from contextlib import contextmanager

import aiohttp
from aiohttp import web

_OPENAI_FIELDS = {"model", "prompt", "max_tokens", "temperature", "logprobs", "stream"}
# A server without a tokenizer cannot name tokens in any other way.
WITHOUT_SALT = _OPENAI_FIELDS | {"return_tokens_as_token_ids"}


class Router:
    """`replicas` takes turns among that many caches, which it makes by extending the salt."""

    def __init__(self, url, *, replicas=1, fields=None, counts=True, prefill=None, limit=None):
        self._url, self._prefill, self._limit = url, prefill, limit
        self._turns, self._fields, self._counts = itertools.cycle(range(replicas)), fields, counts
        self.passes_prefill_hits = True
        self.bodies, self.keys = [], set()
        self.most_at_once = self._at_once = 0

    @contextmanager
    def running(self):
        """Yields its URL."""
        application = web.Application()
        application.router.add_post("/v1/completions", self._count_and_complete)
        if not self._prefill:
            application.router.add_get("/v1/models", self._list_models)
        loop = asyncio.new_event_loop()
        runner = web.AppRunner(application, handler_cancellation=True)
        loop.run_until_complete(runner.setup())
        loop.run_until_complete(web.TCPSite(runner, "127.0.0.1", 0).start())
        thread = threading.Thread(target=loop.run_forever)
        thread.start()
        try:
            yield f"http://127.0.0.1:{runner.addresses[0][1]}"
        finally:
            asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result()
            loop.call_soon_threadsafe(loop.stop)
            thread.join()
            loop.close()

    async def _list_models(self, request):
        async with aiohttp.request("GET", f"{self._url}/v1/models") as reply:
            return web.json_response(await reply.json())

    async def _count_and_complete(self, request):
        self.bodies.append(await request.json())
        self.keys.add(request.headers.get("Authorization"))
        if self._limit is not None and len(self.bodies) > self._limit:
            return web.json_response({"error": "slow down\x1b[2J"}, status=429)
        self._at_once += 1
        self.most_at_once = max(self.most_at_once, self._at_once)
        try:
            return await self._complete(request, dict(self.bodies[-1]))
        finally:
            self._at_once -= 1

    async def _complete(self, request, body):
        body["cache_salt"] += f"-{next(self._turns)}"
        if self._fields:
            body = {name: value for name, value in body.items() if name in self._fields}
        if self._prefill:
            first = {"max_tokens": 1, "stream": False}
            first["kv_transfer_params"] = {"do_remote_decode": True}
            async with _post(self._prefill, body | first) as reply:
                body["kv_transfer_params"] = (await reply.json()).get("kv_transfer_params")
            if not self.passes_prefill_hits:
                del body["kv_transfer_params"]["remote_prefill_cached_tokens"]
        async with _post(self._url, body) as reply:
            if not body["stream"] or not reply.ok:
                completion = await reply.json()
                if not self._counts and reply.ok:
                    await _wait_for_prefill(completion.pop("usage"))
                return web.json_response(completion, status=reply.status)
            stream = web.StreamResponse()
            await stream.prepare(request)
            async for chunk in reply.content.iter_any():
                await stream.write(chunk)
            return stream


async def _wait_for_prefill(usage):
    """A tiny model's prefill takes no time, so this adds what a large one's would take."""
    if usage["completion_tokens"] == 1:
        cached = (usage["prompt_tokens_details"] or {}).get("cached_tokens", 0)
        await asyncio.sleep(0.06 * (usage["prompt_tokens"] - cached))


def _post(url, body):
    return aiohttp.request("POST", f"{url}/v1/completions", json=body)
