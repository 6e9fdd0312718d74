"""How the check tries one feature, and what it needs for that.

A trial is a function that uses the feature as a user would, and reads the result from the cache's
bytes and the engine's answers. It returns a sentence that says what it saw, or raises one of the
two exceptions below. It never relies on kvscrub's own report that the feature worked.
"""

import traceback
from typing import NamedTuple

from kvscrub.commands.check.check_engine import Blocks, CheckEngine, Placement, new_salt
from kvscrub.commands.check.prompts import Prompt, Prompts
from kvscrub.commands.redaction import hide_secrets

CRASHED = "the engine crashed"
NO_FREE_BLOCK = "the request left no block outside the prefix cache"
NO_NAN = "the poison is a finite number on this device, or in this cache's dtype"
NO_HIT = "a prompt that was sent again did not hit the prefix cache"


class NotMeasuredError(Exception):
    """This engine gives the check no way to measure a row. The message says why."""


class FeatureFailedError(Exception):
    """A feature did not do what it promises. The message says what happened instead."""


class Tenant(NamedTuple):
    """A salt whose one request has ended, and the blocks that it received."""

    salt: str
    prompt: Prompt
    blocks: Blocks


def describe_crash(error: Exception) -> str:
    return hide_secrets(traceback.format_exception_only(error)[0].splitlines()[0])


def serve_tenant(
    engine: CheckEngine, prompt: Prompt, placement: Placement = "first blocks"
) -> Tenant:
    salt = new_salt()
    reply = engine.run_request(prompt, placement, salt, tokens=1)
    engine.step_until_idle()
    return Tenant(salt, prompt, reply.blocks)


def why_no_prompt_hits(engine: CheckEngine, prompts: Prompts, length: int) -> str | None:
    """Return why the prefix cache cannot serve a prompt of this length, if it cannot."""
    if not engine.config.cache_config.enable_prefix_caching:
        return "prefix caching is off"
    return why_no_prompt_fits(prompts, length)


def why_no_prompt_fits(prompts: Prompts, length: int) -> str | None:
    if length > prompts.longest:
        return f"it takes a prompt of {length:,} tokens, which --max-model-len does not allow"
    return None
