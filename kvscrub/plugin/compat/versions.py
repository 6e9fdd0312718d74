"""The releases on which the tests have run, and the warning for any other."""

import re

OLDEST, NEWEST = (0, 23), (0, 36)


def leading_numbers(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:3]))


def is_before(*release: int) -> bool:
    """Use this only for a change in vLLM that no attribute shows."""
    import vllm

    return leading_numbers(vllm.__version__) < release


def warning_if_untested() -> str | None:
    import vllm

    return warning_for_version(vllm.__version__)


def warning_for_version(version: str) -> str | None:
    """Return a warning if the tests have not run on this version of vLLM."""
    release = leading_numbers(version)[:2]
    # A nightly build is numbered after the last release, but has the code of the next one.
    is_newer = release > NEWEST or (release == NEWEST and ".dev" in version)
    if release >= OLDEST and not is_newer:
        return None
    oldest, newest = (".".join(map(str, bound)) for bound in (OLDEST, NEWEST))
    return (
        f"kvscrub is tested with vLLM {oldest} to {newest}, and this is {version}. It may miss "
        "features that this release added or renamed. Confirm the result with `kvscrub check`."
    )
