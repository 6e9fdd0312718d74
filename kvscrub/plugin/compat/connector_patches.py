"""Finds the code that a KV connector's package has put into a worker's steps."""

import inspect
from collections.abc import Iterator
from contextlib import suppress
from functools import partial, partialmethod

from kvscrub.plugin.compat.connectors import with_members
from kvscrub.plugin.compat.protocols import KVConnector, Worker

_METHODS_OUTSIDE_STEPS = {
    "__init__",
    "initialize_kv_cache",
    "load_model",
    "profile_run",
    "shutdown",
}


def methods_patched_by(connector: KVConnector, worker: Worker) -> list[str]:
    """Name the runner's methods, and the worker's `execute_model`, that run the package's code.

    vLLM and the platform's package bring runners as well as connectors, so they do not count.
    """
    from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1
    from vllm.platforms import current_platform

    packages = {
        _package_of(cls.__module__)
        for member in with_members(connector)
        for cls in type(member).__mro__
        if issubclass(cls, KVConnectorBase_V1)
    } - {"vllm", _package_of(type(current_platform).__module__)}
    methods = [
        *(one for one in _members_of(worker.model_runner) if one[1] not in _METHODS_OUTSIDE_STEPS),
        *(one for one in _members_of(worker) if one[1] == "execute_model"),
    ]
    return [
        f"{class_name}.{name}"
        for class_name, name, method in methods
        if packages.intersection(_packages_in(method, seen=set()))
    ]


def _members_of(instance: object) -> Iterator[tuple[str, str, object]]:
    """Yield the class's name, the name and the value of each member, the instance's own too."""
    names_in_class = set(dir(type(instance)))
    for name, value in vars(instance).items():
        if name in names_in_class:
            yield type(instance).__name__, name, value
    for cls in type(instance).__mro__:
        for name, value in vars(cls).items():
            yield cls.__name__, name, value


def _packages_in(function: object, seen: set[int]) -> Iterator[str]:
    """Yield the package of a function, and of each one that it wraps."""
    if id(function) in seen:
        return
    seen.add(id(function))
    wrapped: list[object] = []
    if inspect.ismethod(function):
        wrapped = [function.__func__]
    elif isinstance(function, partial | partialmethod):
        wrapped = [function.func, *function.args]
    elif inspect.isfunction(function):
        # Not `__module__`, which `functools.wraps` copies from the original.
        yield (package := _package_of(function.__globals__.get("__name__", "")))
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # The cell is empty.
                wrapped.append(cell.cell_contents)
        # A patch can keep the original in a global. vLLM's own globals are not patches.
        if package not in ("vllm", "torch"):
            wrapped += map(function.__globals__.get, function.__code__.co_names)
    for inner in wrapped:
        yield from _packages_in(inner, seen)


def _package_of(module: str) -> str:
    return module.partition(".")[0]
