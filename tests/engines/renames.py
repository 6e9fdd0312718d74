"""Renames an attribute throughout one of vLLM's real classes, as a later release might."""

import inspect
from importlib import import_module
from types import CodeType


def rename(patches, owner, name):
    """`owner` is `module:Class`. The class and its bases go on working, under the new name."""
    module, _, class_name = owner.partition(":")
    new_name = f"{name}_renamed"
    for cls in getattr(import_module(module), class_name).__mro__:
        if not cls.__module__.startswith(module.partition(".")[0]):
            continue
        for member in list(vars(cls).values()):
            function = inspect.unwrap(member.fget if isinstance(member, property) else member)
            if inspect.isfunction(function):
                patches.setattr(function, "__code__", _renamed(function.__code__, name, new_name))
        if name in vars(cls):
            patches.setattr(cls, new_name, vars(cls)[name], raising=False)
            patches.delattr(cls, name)


def _renamed(code, name, new_name):
    return code.replace(
        co_names=tuple(new_name if one == name else one for one in code.co_names),
        co_consts=tuple(
            _renamed(one, name, new_name) if isinstance(one, CodeType) else one
            for one in code.co_consts
        ),
    )
