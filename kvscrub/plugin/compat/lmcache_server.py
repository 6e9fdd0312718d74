"""Deletes objects from LMCache's servers, through their HTTP API.

A server cannot list a tenant's objects, and its ZMQ protocol can only clear everybody's. So the
caller must know each chunk. A chunk is one object for each rank and each group of layers.
"""

import json
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from http.client import HTTPException
from importlib import import_module
from itertools import product
from typing import Any, NamedTuple
from urllib import request

from kvscrub.adapters.errors import InvalidValueError, KVScrubError
from kvscrub.integration.attributes import require
from kvscrub.plugin.compat.protocols import KVConnector

URLS = "kvscrub.lmcache_http_urls"
"""The key in `kv_connector_extra_config`. Neither the connector nor ZMQ tells these addresses."""
SECONDS_FOR_ANSWER = 10
_KEYS_IN_CALL = 2048
"""A server's lookups wait for a call, and it refuses one with more than 10,000 keys."""
_URL = re.compile(r"https?://[^\s/?#@]+/?")


class ServerError(KVScrubError):
    """Its text never has the server's answer, which can quote a salt."""


class Chunk(NamedTuple):
    salt: str
    digest: bytes


class Transfer(NamedTuple):
    request_id: str
    salt: str
    tokens: list[int]
    end: int


@dataclass
class Deletion:
    num_objects: int = 0
    """Those that were in memory."""
    left: set[Chunk] = field(default_factory=set)
    """The chunks that a server may have kept, because of a lock or a failure."""
    error: ServerError | None = None
    tiers: set[str] = field(default_factory=set)
    """The types of the servers' second tiers."""


def configured_urls(connector: KVConnector) -> list[str]:
    value = require(connector, "_kv_transfer_config").get_from_extra_config(URLS, None)
    if value is None:
        return []
    urls = [
        str(url).strip() for url in (value if isinstance(value, list) else str(value).split(","))
    ]
    if not (urls and all(map(_URL.fullmatch, urls))):
        # The value is left out, because it could have a password.
        raise InvalidValueError(
            f"{URLS} must be the address of each LMCache server's HTTP API, such as "
            "http://127.0.0.1:8080, with commas between them, and with no path or password."
        )
    return [url.rstrip("/") for url in urls]


def transfers_in(metadata: object) -> Iterator[Transfer]:
    """Yield a step's loads and stores, with the tokens and the salt that the server is given."""
    for one in require(metadata, "requests"):
        yield Transfer(one.request_id, one.cache_salt, one.op.token_ids, one.op.end)


class Servers:
    """Those of one `LMCacheMPConnector`."""

    def __init__(self, connector: KVConnector, urls: list[str], worker_ids: list[int]) -> None:
        """Raise unless these are the servers that the workers use, and they hash as expected."""
        self._urls, adapter = urls, require(connector, "scheduler_adapter")
        try:
            self._num_groups = _check_and_count_groups(urls, worker_ids)
        except ServerError as error:
            raise InvalidValueError(f"{URLS} cannot be used: {error}.") from None
        hasher = require(import_module("lmcache.v1.multiprocess.token_hasher"), "TokenHasher")
        self._hasher = hasher(require(adapter, "lmcache_tokens_per_chunk"), "blake3")
        self._key_class = require(import_module("lmcache.v1.distributed.api"), "ObjectKey")
        self._model_name, size = require(adapter, "model_name"), require(adapter, "world_size")
        rank_of = require(self._key_class, "ComputeKVRank")
        self._ranks = [rank_of(size, rank, size, rank) for rank in range(size)]

    def chunks_of(self, transfer: Transfer) -> list[Chunk]:
        """Return all that lead up to the transfer's end."""
        try:
            self._key_class(b"", self._model_name, 0, cache_salt=transfer.salt)
        except ValueError:
            # No object can have this salt, and a server would refuse a whole call that names it.
            return []
        digests = self._hasher.compute_chunk_hashes(transfer.tokens, end=transfer.end)
        return [Chunk(transfer.salt, digest) for digest in digests]

    def delete(self, chunks: Sequence[Chunk]) -> Deletion:
        deletion, size = Deletion(), _KEYS_IN_CALL // (len(self._ranks) * self._num_groups) or 1
        for url in self._urls:
            start = 0
            try:
                tiers = {one["type_name"] for one in _call(url, "/config/adapters")["adapters"]}
                deletion.tiers |= tiers
                for start in range(0, len(chunks), size):
                    self._delete_batch(url, tiers, chunks[start : start + size], deletion)
            except (KeyError, ServerError, TypeError) as error:
                unexpected = ServerError(f"{url} gave an answer of another form than expected")
                deletion.error = error if isinstance(error, ServerError) else unexpected
                deletion.left.update(chunks[start:])
        return deletion

    def _delete_batch(
        self, url: str, tiers: Collection[str], chunks: Sequence[Chunk], deletion: Deletion
    ) -> None:
        """This never uses `force`, which frees memory that a transfer is still using."""
        keys = [
            {
                "chunk_hash_hex": chunk.digest.hex(),
                "model_name": self._model_name,
                "kv_rank": rank,
                "object_group_id": group,
                "cache_salt": chunk.salt,
            }
            for chunk, rank, group in product(chunks, self._ranks, range(self._num_groups))
        ]
        # Memory goes first, so that nothing is written to a second tier afterwards. It also goes
        # last, because a lookup that was under way can bring an object back from there.
        for tier in [None, *tiers, None] if tiers else [None]:
            body = {"keys": keys, "tier": "l2" if tier else "l1", "adapter": tier}
            answer = _call(url, "/cache/objects", body)
            if tier is None:
                deletion.num_objects += answer["deleted"]
            if answer["skipped"] or not answer["ok"]:
                deletion.left.update(chunks)


def _check_and_count_groups(urls: list[str], worker_ids: list[int]) -> int:
    registered: dict[str, Any] = {}
    for url in urls:
        status = _call(url, "/status")
        if "hash_algorithm" not in status:
            raise ServerError(f"{url} is not an LMCache server")
        # The others start from a value that can differ from process to process.
        if status["hash_algorithm"] != "blake3":
            raise ServerError(f"{url} must run with its default, --hash-algorithm blake3")
        registered |= status.get("non_cuda_context_meta", {}) | status.get("cache_context_meta", {})
    if not all(str(one) in registered for one in worker_ids):
        raise ServerError("a worker of this engine uses another server than those that it names")
    layouts = [registered[str(one)].get("kv_cache_layout", {}) for one in worker_ids]
    groups = [group for layout in layouts for group in layout.get("kernel_groups", ())]
    return 1 + max((int(group["object_group_idx"]) for group in groups), default=0)


def _call(url: str, path: str, to_delete: object = None) -> dict[str, Any]:
    method, body = ("DELETE", json.dumps(to_delete).encode()) if to_delete else ("GET", None)
    call = request.Request(url + path, body, {"Content-Type": "application/json"}, method=method)
    # The environment's proxy must not see a salt. urllib follows no redirect of a DELETE.
    opener = request.build_opener(request.ProxyHandler({}))
    try:
        with opener.open(call, timeout=SECONDS_FOR_ANSWER) as answer:
            return dict(json.load(answer))
    except (OSError, HTTPException, TypeError, ValueError) as error:
        cause = error if isinstance(error, OSError) else type(error).__name__
        raise ServerError(f"{url} did not answer as expected ({cause})") from None
