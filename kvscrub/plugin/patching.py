"""Wrapping vLLM's methods, assignments and imports."""

import functools
import inspect
import operator
import sys
import traceback
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from importlib import import_module
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Generic, NamedTuple, TypeVar, cast

from kvscrub.integration.attributes import MissingHookError, require

T = TypeVar("T")
Instance = TypeVar("Instance")
ModulePatch = Callable[[ModuleType], None]


class Patch(NamedTuple):
    """Makes `owner.method(...)` call `wrapper(original, ...)`.

    The owner is an instance or a module. It is never a class, because platforms such as
    vllm-ascend bring schedulers and runners of their own.
    """

    owner: object
    method: str
    wrapper: Callable[..., object]


class Patches:
    """A table of patches, with at most one for each method, that is installed as a whole."""

    def __init__(self, rows: Iterable[Patch] = ()) -> None:
        self.rows = list(rows)
        methods = [(id(row.owner), row.method) for row in self.rows]
        assert len(set(methods)) == len(methods), "A method has two wrappers."
        self._installed = ExitStack()

    def install(self) -> None:
        for owner, method, wrapper in self.rows:
            self._installed.enter_context(replaced(owner, method, _wrapped(owner, method, wrapper)))

    def uninstall(self) -> None:
        self._installed.close()


def _wrapped(owner: object, name: str, wrapper: Callable[..., object]) -> Callable[..., object]:
    """Only `wrapper` runs as Python code, because each call shows in a small model's speed."""
    original = method = require(owner, name)
    if inspect.ismethod(method) and method.__self__ is owner and name not in vars(owner):

        class LookUpAtEachCall:
            """The owner's class can be given a new method after start-up.

            Calling an instance reads this property, which gives the class's present function, and
            then calls that.
            """

            owner_class = type(owner)
            __call__ = property(operator.attrgetter(f"owner_class.{name}"))

        original = functools.partial(cast("Callable[..., object]", LookUpAtEachCall()), owner)
    # vLLM reads a method's signature when it decodes a call from another process.
    return functools.update_wrapper(functools.partial(wrapper, original), method)


def wrap(owner: object, name: str, wrapper: Callable[..., object]) -> None:
    """Apply one `Patch` for good. This is for a module's function, and for the commands."""
    setattr(owner, name, _wrapped(owner, name, wrapper))


def wrap_method(owner: type, name: str, wrapper: Callable[..., object]) -> None:
    """Like `wrap`, for a class. The wrapper gets the original, and then the instance."""
    original = require(owner, name)

    @functools.wraps(original)
    def method(*args: object, **kwargs: object) -> object:
        return wrapper(original, *args, **kwargs)

    setattr(owner, name, method)


class replaced:
    """Sets an attribute of an instance or a module until the `with` block ends.

    It is a class because steps use it, and `contextlib.contextmanager` takes several times as long.
    """

    def __init__(self, owner: object, name: str, value: object) -> None:
        self._attributes, self._name, self._value = vars(owner), name, value

    def __enter__(self) -> None:
        attributes, name = self._attributes, self._name
        self._before = {name: attributes[name]} if name in attributes else {}
        attributes[name] = self._value

    def __exit__(self, *error: object) -> None:
        del self._attributes[self._name]
        self._attributes.update(self._before)


class Attachment(Generic[T]):
    """A typed attribute in which kvscrub keeps its own state on one of vLLM's objects."""

    def __init__(self, name: str) -> None:
        self._name = f"_kvscrub_{name}"

    def set(self, owner: object, value: T) -> None:
        vars(owner)[self._name] = value

    def is_set(self, owner: object) -> bool:
        return self._name in vars(owner)

    def get(self, owner: object) -> T:
        value: T = require(owner, self._name)
        return value

    def get_or(self, owner: object, default: T) -> T:
        value: T = vars(owner).get(self._name, default)
        return value


_WAS_CONSTRUCTED: Attachment[bool] = Attachment("was_constructed")


def after_assignment(
    owner: type[Instance], name: str, callback: Callable[[Instance, T], None]
) -> None:
    """Call `callback(instance, value)` when the constructor of an `owner` sets an attribute.

    So does each later assignment. An instance that skipped its constructor, as some of vLLM's
    tests make, is left alone.
    """
    methods = filter(inspect.isfunction, vars(owner).values())
    if not any(name in method.__code__.co_names for method in methods):
        raise MissingHookError(f"{owner.__name__}.{name}")
    stored_as = f"_kvscrub_{name}"

    def assign(instance: Instance, value: T) -> None:
        setattr(instance, stored_as, value)
        if _WAS_CONSTRUCTED.is_set(instance) or _is_under_construction(instance):
            _WAS_CONSTRUCTED.set(instance, True)
            callback(instance, value)

    def delete(instance: Instance) -> None:
        delattr(instance, stored_as)

    setattr(owner, name, property(operator.attrgetter(stored_as), assign, delete))


def _is_under_construction(instance: object) -> bool:
    return any(
        frame.f_code.co_name == "__init__" and frame.f_locals.get("self") is instance
        for frame, _ in traceback.walk_stack(inspect.currentframe())
    )


def when_imported(module_name: str, patch: ModulePatch) -> None:
    """Patch a module now if it is imported, and otherwise right after its first import.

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
    def __init__(self, module_name: str, patch: ModulePatch) -> None:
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

    def _execute_then_patch(self, execute: ModulePatch, module: ModuleType) -> None:
        execute(module)
        self._patch(module)
