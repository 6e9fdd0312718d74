"""Taking kvscrub's hooks off an engine that is idle, so that it runs as in stock vLLM."""

import inspect
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias

from kvscrub.integration.attributes import require
from kvscrub.integration.zeroer import RunnerZeroer
from kvscrub.plugin.compat import probes
from kvscrub.plugin.compat.connectors import with_members
from kvscrub.plugin.compat.runner import is_v2
from kvscrub.plugin.compat.worker import worker_connector
from kvscrub.plugin.patching import Attachment

Installed: TypeAlias = dict[tuple[int, str], object]
"""The value of each hook, by its owner's index and the attribute's name."""

_PACKAGES_WITH_HOOKS = ("kvscrub.plugin.", "kvscrub.integration.", "kvscrub.ascend.")


class Hooks:
    """The functions and the zeroer that kvscrub has put on some of vLLM's objects."""

    def __init__(self, *owners: object) -> None:
        self._attributes = [vars(owner) for owner in owners if owner is not None]

    def installed(self) -> Installed:
        return {
            (owner, name): value
            for owner, attributes in enumerate(self._attributes)
            for name, value in attributes.items()
            if _is_hook(value)
        }

    def install(self, hooks: Installed) -> None:
        """Replace the present hooks with these. The classes' own methods serve in between."""
        for owner, name in self.installed():
            del self._attributes[owner][name]
        for (owner, name), value in hooks.items():
            self._attributes[owner][name] = value


def core_of(llm: Any) -> Any:
    return require(llm, "llm_engine.engine_core.engine_core")


def step_until_idle(llm: Any) -> None:
    core = core_of(llm)
    while core.scheduler.has_requests() or core.batch_queue:
        llm.llm_engine.step()
        # A connector's threads need the GIL to end their stores.
        time.sleep(0.001)


def engine_hooks(llm: Any) -> Hooks:
    core = core_of(llm)
    scheduler, manager = core.scheduler, core.scheduler.kv_cache_manager
    connector = scheduler.get_kv_connector()
    connectors = with_members(connector) if connector else ()
    return Hooks(core, scheduler, manager, manager.coordinator, manager.block_pool, *connectors)


@contextmanager
def as_stock_vllm(llm: Any) -> Iterator[None]:
    """Take the hooks off the scheduler and every worker, and put vLLM's own zeroer back.

    No step may be in flight at either end. The front end's hooks stay, and so does the one on a
    draft model's logits, which a CUDA graph may have captured.
    """
    hooks = engine_hooks(llm)
    installed = hooks.installed()
    hooks.install({})
    llm.collective_rpc(_switch_worker, args=(True,))
    yield
    llm.collective_rpc(_switch_worker, args=(False,))
    hooks.install(installed)


class _WorkerSwitch:
    """Keeps a worker's hooks and vLLM's own zeroer, and installs either."""

    def __init__(self, worker: Any) -> None:
        runner = worker.model_runner
        model_state = runner.model_state if is_v2(runner) else None
        self._hooks = Hooks(worker, runner, runner.model, model_state, worker_connector())
        self._runner_attributes = vars(runner)
        self._installed = self._hooks.installed()
        self._hooks.install({})
        # kvscrub has replaced vLLM's own zeroer, so build that again as vLLM's worker does.
        if runner.kv_cache_config.needs_kv_cache_zeroing:
            require(runner, probes.ZEROING_HOOK.name)()
        rebuilt = vars(runner).keys() & {name for _, name in self._installed}
        self._vllms_own = {name: vars(runner)[name] for name in rebuilt}

    def to_stock(self) -> None:
        """Remove the hooks, and install vLLM's own zeroer."""
        self._hooks.install({})
        self._runner_attributes.update(self._vllms_own)

    def to_kvscrub(self) -> None:
        self._hooks.install(self._installed)


_SWITCH: Attachment[_WorkerSwitch] = Attachment("bench_switch")


def _switch_worker(wrapper: Any, to_stock: bool) -> None:
    if not _SWITCH.is_set(wrapper):
        _SWITCH.set(wrapper, _WorkerSwitch(wrapper.worker))
    switch = _SWITCH.get(wrapper)
    (switch.to_stock if to_stock else switch.to_kvscrub)()


def _is_hook(value: object) -> bool:
    if inspect.isfunction(value) or inspect.ismethod(value):
        return str(value.__module__).startswith(_PACKAGES_WITH_HOOKS)
    return isinstance(value, RunnerZeroer)
