"""The releases on which the tests have run. Nothing but a warning depends on a version number."""

import re

OLDEST, NEWEST = (0, 23), (0, 35)


def warning_if_untested() -> str | None:
    import vllm

    release = tuple(map(int, re.findall(r"\d+", vllm.__version__)[:2]))
    if OLDEST <= release <= NEWEST:
        return None
    oldest, newest = (".".join(map(str, bound)) for bound in (OLDEST, NEWEST))
    return (
        f"kvscrub is tested with vLLM {oldest} to {newest}, and this is {vllm.__version__}. It "
        "found the hooks that it needs, but may miss features that this release added or renamed. "
        "Confirm the result with `kvscrub check`."
    )
