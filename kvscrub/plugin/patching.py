"""Wrapping vLLM's methods, assignments and imports."""

import inspect
import operator
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from kvscrub.integration.hooks import MissingHookError, require

Patch = Callable[[ModuleType], None]


def wrap(instance: object, name: str, around: Callable[..., Any]) -> None:
    """Replace a method of one object, or a module's function, with `around(original, ...)`."""
    original = require(instance, name)
    # A cycle would keep the object, and any cache that it holds, until a garbage collection.
    is_own_method = inspect.ismethod(original) and original.__self__ is instance
    get_original = weakref.WeakMethod(original) if is_own_method else lambda: original

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return around(get_original(), *args, **kwargs)

    setattr(instance, name, wrapper)


@contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    """Give an instance or a module another attribute for a while."""
    attributes = vars(owner)
    before = {name: attributes[name]} if name in attributes else {}
    attributes[name] = value
    try:
        yield
    finally:
        del attributes[name]
        attributes.update(before)


def after_assignment(owner: type, name: str, callback: Callable[[Any, Any], None]) -> None:
    """Call `callback(instance, value)` whenever an instance of `owner` sets an attribute."""
    methods = filter(inspect.isfunction, vars(owner).values())
    if not any(name in method.__code__.co_names for method in methods):
        raise MissingHookError(f"{owner.__name__}.{name}")
    stored_as = f"_kvscrub_{name}"

    def assign(instance: Any, value: Any) -> None:
        setattr(instance, stored_as, value)
        callback(instance, value)

    setattr(owner, name, property(operator.attrgetter(stored_as), assign))


def when_imported(module_name: str, patch: Patch) -> None:
    """Patch a module now if it is loaded, and else as soon as something loads it.

    Importing it here would slow the processes that never need it, and would bind its imports
    before a platform's plugin has had its turn to replace them.
    """
    if module_name in sys.modules:
        patch(sys.modules[module_name])
    elif _exists(module_name):
        sys.meta_path.insert(0, _PatchAfterImport(module_name, patch))
    else:
        raise MissingHookError(f"module {module_name}")


def _exists(module_name: str) -> bool:
    """Like `importlib.util.find_spec`, without importing the packages in between."""
    top, *packages, _ = module_name.split(".")
    folders = [str(Path(root, *packages)) for root in import_module(top).__path__]
    return PathFinder.find_spec(module_name, folders) is not None


class _PatchAfterImport(MetaPathFinder):
    def __init__(self, module_name: str, patch: Patch) -> None:
        self._module_name = module_name
        self._patch = patch

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if fullname != self._module_name:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if spec := finder.find_spec(fullname, path, target):
                wrap(spec.loader, "exec_module", self._execute_then_patch)
                return spec
        return None

    def _execute_then_patch(self, execute: Patch, module: ModuleType) -> None:
        execute(module)
        self._patch(module)
