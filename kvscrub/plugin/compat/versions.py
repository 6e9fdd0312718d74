"""The releases on which the tests have run. Only a warning depends on vLLM's version number."""

import re

OLDEST, NEWEST = (0, 23), (0, 36)


def leading_numbers(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:3]))


def warning_if_untested() -> str | None:
    import vllm

    release = leading_numbers(vllm.__version__)[:2]
    if OLDEST <= release <= NEWEST:
        return None
    oldest, newest = (".".join(map(str, bound)) for bound in (OLDEST, NEWEST))
    return (
        f"kvscrub is tested with vLLM {oldest} to {newest}, and this is {vllm.__version__}. It "
        "found the hooks that it needs, but may miss features that this release added or renamed. "
        "Confirm the result with `kvscrub check`."
    )
