"""vLLM 0.28 and 0.29's proxy does not pass an encoder's names on to the server that needs them.

That server could not tell which contents a reference stands for. If the encoder reports no shape,
the proxy sends the item itself.
"""

from collections.abc import Callable
from typing import Any

from kvscrub.integration.protocols import VllmConfig
from kvscrub.plugin.compat.media_caches import encoder_role
from kvscrub.plugin.compat.protocols import Request
from kvscrub.plugin.compat.versions import is_before


def is_needed(config: VllmConfig) -> bool:
    return encoder_role(config) == "ec_producer" and is_before(0, 30) and not is_before(0, 28)


def report_no_shapes(
    original: Callable[[Request], tuple[bool, dict[str, Any] | None]], request: Request
) -> tuple[bool, dict[str, Any] | None]:
    """Wraps the encoder-cache connector's `request_finished`."""
    keeps_blocks, for_proxy = original(request)
    if for_proxy and "ec_items" in for_proxy:
        for_proxy["ec_items"] = [{"mm_hash": item["mm_hash"]} for item in for_proxy["ec_items"]]
    return keeps_blocks, for_proxy
