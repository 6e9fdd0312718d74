"""Finds the code that a KV connector's package has put into a worker's steps."""

import inspect
from collections.abc import Iterator
from contextlib import suppress

from kvscrub.plugin.compat.connectors import with_members
from kvscrub.plugin.compat.protocols import KVConnector, Worker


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
        *((cls, name) for cls in type(worker.model_runner).__mro__ for name in vars(cls)),
        *((cls, "execute_model") for cls in type(worker).__mro__),
    ]
    return [
        f"{cls.__name__}.{name}"
        for cls, name in methods
        if packages.intersection(_packages_in(vars(cls).get(name), seen=set()))
    ]


def _packages_in(function: object, seen: set[int]) -> Iterator[str]:
    """Yield the package of a function, and of each one that it wraps."""
    if not inspect.isfunction(function) or id(function) in seen:
        return
    seen.add(id(function))
    # Not `__module__`, which `functools.wraps` copies from the original.
    yield _package_of(function.__globals__.get("__name__", ""))
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # The cell is empty.
            yield from _packages_in(cell.cell_contents, seen)


def _package_of(module: str) -> str:
    return module.partition(".")[0]
