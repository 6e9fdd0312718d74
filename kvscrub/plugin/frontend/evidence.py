"""The one line that each reset and each forget logs, for an operator's records."""

import json
import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager

from kvscrub.adapters.errors import KVScrubError
from kvscrub.plugin.log import logger


@contextmanager
def logged(event: str, **arguments: object) -> Iterator[dict[str, object]]:
    """Log the outcome of the `with` block as JSON, with what the block adds to the yielded dict."""
    start, result = time.monotonic(), dict[str, object]()
    outcome = "done"
    try:
        yield result
    except KVScrubError as error:
        outcome, result["reason"] = "refused", str(error)
        raise
    except BaseException as error:
        outcome, result["reason"] = "interrupted", type(error).__name__
        raise
    finally:
        result.setdefault("seconds", round(time.monotonic() - start, 6))
        line = {"event": event, "outcome": outcome, **arguments, **result}
        _log_at_any_level(json.dumps(line))


def _log_at_any_level(line: str) -> None:
    """Log at INFO. If no handler takes that level, use those that come nearest to it.

    `VLLM_LOGGING_LEVEL` sets the level of both vLLM's logger and its handler.
    """
    handlers: list[logging.Handler] = []
    ancestor: logging.Logger | None = logger
    while ancestor:
        handlers += [one for one in ancestor.handlers if not isinstance(one, logging.NullHandler)]
        ancestor = ancestor.parent if ancestor.propagate else None
    handlers = handlers or [logging.StreamHandler()]
    level = max(logging.INFO, min(handler.level for handler in handlers))
    path, number, *_ = logger.findCaller()
    message = "kvscrub event: %s"
    record = logger.makeRecord(logger.name, logging.INFO, path, number, message, (line,), None)
    for handler in handlers:
        if handler.level <= level:
            handler.handle(record)
