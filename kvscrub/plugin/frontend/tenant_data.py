"""After a forget or a reset, drops what the server keeps of requests outside the KV cache.

| The data                              | Lies in                       | Its owner in kvscrub    |
|---------------------------------------|-------------------------------|-------------------------|
| Conversations of the Responses API    | Each API server               | `conversations`         |
| The multimodal processor's cache      | Each API server, or an engine | `media`                 |
| The encoder cache, and token ids      | The workers                   | `engine.tenant_data`    |

In this module, a tenant of None stands for everybody.
"""

import asyncio
import weakref
from collections.abc import Sequence

from kvscrub.integration.attributes import require
from kvscrub.plugin.compat.protocols import AsyncLLM, LLMEngine
from kvscrub.plugin.frontend.client import (
    call_all_engines,
    call_engine,
    call_first_engine,
    start_engine_call,
    unless_refused,
)
from kvscrub.plugin.frontend.conversations import drop_conversations
from kvscrub.plugin.frontend.media import media_of
from kvscrub.plugin.log import logger
from kvscrub.plugin.messages import engine_calls
from kvscrub.plugin.messages.forget import Tenant, TenantDataReceipt

SECONDS_FOR_OTHER_SERVERS = 10
_ACTION = "drop the data outside the KV cache"
_OTHER_SERVERS = "the images and conversations in another API server, which did not answer"


def drop_tenant_data(llm: LLMEngine, tenant: Tenant | None) -> list[TenantDataReceipt]:
    receipts = unless_refused(_ACTION, [call_engine(llm, engine_calls.drop_tenant_data, tenant)])
    if llm.vllm_config.model_config.is_multimodal_model:
        keys = media_of(require(llm, "renderer")).drop(tenant, _media_keys(receipts))
        call_engine(llm, engine_calls.drop_received_media, keys, [])
        receipts[0]["not_reached"] += _media_not_reached(llm)
    return receipts


async def drop_tenant_data_async(llm: AsyncLLM, tenant: Tenant | None) -> list[TenantDataReceipt]:
    answers = await call_all_engines(llm, engine_calls.drop_tenant_data, tenant)
    receipts = unless_refused(_ACTION, answers)
    await _drop_in_this_server(llm, tenant, _media_keys(receipts))
    receipts[0]["not_reached"] += _media_not_reached(llm)
    if not await _drop_in_other_servers(llm, tenant):
        receipts[0]["not_reached"].append(_OTHER_SERVERS)
    return receipts


def warn_of_data_left(receipts: Sequence[TenantDataReceipt]) -> None:
    if places := dict.fromkeys(place for one in receipts for place in one["not_reached"]):
        logger.warning("kvscrub reset vLLM's cache, but did not reach %s.", "; ".join(places))


async def follow_other_servers(get_llm: "weakref.ref[AsyncLLM]") -> None:
    """Drop what another API server is asked to, until the engine ends. Does not keep it alive."""
    has_done_last = False
    try:
        while (llm := get_llm()) and _other_servers(llm):
            client, call = llm.engine_core, engine_calls.next_erasure
            answer = start_engine_call(
                llm, client.core_engines[0], call, client.client_index, has_done_last
            )
            del llm, client
            tenant = await answer
            if llm := get_llm():
                await _drop_in_this_server(llm, tenant, [])
            has_done_last = True
    except Exception:
        if (llm := get_llm()) and not llm.errored:
            logger.exception("kvscrub: a forget through another API server cannot reach this one.")


async def _drop_in_this_server(llm: AsyncLLM, tenant: Tenant | None, also: list[str]) -> None:
    # A reset also serves a change of weights, and a conversation cannot be recomputed.
    if tenant:
        drop_conversations(llm, tenant)
    if not llm.vllm_config.model_config.is_multimodal_model:
        return
    media, executor = media_of(require(llm, "renderer")), require(llm, "renderer._mm_executor")
    keys = await asyncio.get_running_loop().run_in_executor(executor, media.drop, tenant, also)
    # Nothing may be awaited here. A request that is processed after the drop sends its data again,
    # and this call must reach the engine before it does.
    keep = media.keys_needed_by_others(tenant)
    await call_all_engines(llm, engine_calls.drop_received_media, keys, keep)


async def _drop_in_other_servers(llm: AsyncLLM, tenant: Tenant | None) -> bool:
    if not (servers := _other_servers(llm)):
        return True
    call = asyncio.create_task(
        call_first_engine(llm, engine_calls.announce_erasure, tenant, servers)
    )
    try:
        return await asyncio.wait_for(call, SECONDS_FOR_OTHER_SERVERS)
    except asyncio.TimeoutError:
        return False


def _other_servers(llm: AsyncLLM) -> list[int]:
    """Return the indices of the other API servers, if they can have anybody's data."""
    from vllm import envs

    client = llm.engine_core
    if llm.vllm_config.model_config.is_multimodal_model or envs.VLLM_ENABLE_RESPONSES_API_STORE:
        return [one for one in range(require(client, "client_count")) if one != client.client_index]
    return []


def _media_keys(receipts: Sequence[TenantDataReceipt]) -> list[str]:
    return [key for one in receipts for key in one["media_keys"]]


def _media_not_reached(llm: LLMEngine | AsyncLLM) -> list[str]:
    from vllm import envs

    if not llm.vllm_config.model_config.is_multimodal_model:
        return []
    places = []
    # No request can name what was dropped there, but the bytes stay until they are overwritten.
    if media_of(require(llm, "renderer")).is_in_shared_memory:
        places.append("the shared memory of the multimodal processor's cache")
    # vLLM downloads a file before it knows the request's salt.
    if envs.VLLM_MEDIA_CACHE:
        places.append("the downloaded files in VLLM_MEDIA_CACHE")
    return places
