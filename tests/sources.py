"""Reads the source of the installed vLLM and vllm-ascend, without importing either.

Many of their classes cannot be imported without a GPU or an NPU.
"""

import ast
import functools
import os
import sys
from importlib.util import find_spec
from pathlib import Path

from kvscrub.integration.attributes import Probe
from tests.engines.releases import RELEASE

ASCEND_RELEASE = os.environ.get("ASCEND_RELEASE", "")
"""The release of vllm-ascend that `./run` chose, if this vLLM has one."""
VLLM_ASCEND_WHEEL = Path(sys.prefix, f"vllm-ascend-{ASCEND_RELEASE}")
"""Where `./run` unpacks it. On the search path, it would be every engine's platform."""


def probes_in(module):
    return {name: value for name, value in vars(module).items() if isinstance(value, Probe)}


def assert_defined_where_it_says(probe):
    """The installed release has each definition if, and only if, its range includes it."""
    assert probe.definitions
    for definition in probe.definitions:
        since, until = _release(definition.since or "0.0"), _release(definition.until or "9.9")
        is_expected = since <= RELEASE <= until
        assert defines(definition.owner, probe.name) == is_expected, (
            f"{definition.owner} should {'' if is_expected else 'not '}define {probe.name}"
        )


def defines(owner, name):
    """Whether `module` or `module:Class` defines, imports or assigns an attribute of this name."""
    if (scope := _scope_of(owner)) is None:
        return False
    assigned = (
        node.attr
        for node in ast.walk(scope)
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
    )
    registered = (
        node.args[0].value
        for node in ast.walk(scope)
        if isinstance(node, ast.Call)
        and ast.unparse(node.func).endswith(".register_parameter")
        and isinstance(node.args[0], ast.Constant)
    )
    return name in {*assigned, *registered} or any(
        name in _names_bound_by(node) for node in scope.body
    )


def public_members(owner):
    """The fields, methods and instance attributes that `module:Class` itself defines."""
    scope = _scope_of(owner)
    assert scope, f"there is no {owner}"
    of_instances = (
        node.attr
        for node in ast.walk(scope)
        if isinstance(node, ast.Attribute)
        and isinstance(node.ctx, ast.Store)
        and ast.unparse(node.value) == "self"
    )
    of_class = (name for node in scope.body for name in _names_bound_by(node))
    return {name for name in (*of_class, *of_instances) if not name.startswith("_")}


def _scope_of(owner):
    module, _, class_name = owner.partition(":")
    top, *inner = module.split(".")
    path = _folder_of(top).joinpath(*inner).with_suffix(".py")
    scope = _parse(path) if path.exists() else None
    if scope and class_name:
        classes = (node for node in scope.body if isinstance(node, ast.ClassDef))
        return next((node for node in classes if node.name == class_name), None)
    return scope


def source_of(module):
    top, *inner = module.split(".")
    return _folder_of(top).joinpath(*inner).with_suffix(".py").read_text()


def cache_classes(*packages):
    """The dotted names of all subclasses of `KVCacheSpec` and `SingleTypeKVCacheManager`."""
    bases_of = {
        ".".join([package, *path.relative_to(folder).with_suffix("").parts, node.name]): {
            name for base in node.bases for name in _original_names(base, _parse(path))
        }
        for package in packages
        for folder in [_folder_of(package)]
        for path in folder.rglob("*.py")
        if _may_define_a_cache_class(path.read_text())
        for node in ast.walk(_parse(path))
        if isinstance(node, ast.ClassDef)
    }
    found, names = set(), {"KVCacheSpec", "SingleTypeKVCacheManager"}
    while new := {name for name, bases in bases_of.items() if bases & names} - found:
        found |= new
        names |= {name.rpartition(".")[2] for name in new}
    return found


def _original_names(base, tree):
    """A base class's name, and whatever its module imports under that name."""
    name = ast.unparse(base).rpartition(".")[2]
    return [name, *(alias.name for alias in _imports(tree) if alias.asname == name)]


@functools.cache
def _imports(tree):
    return [node for node in ast.walk(tree) if isinstance(node, ast.alias)]


def _may_define_a_cache_class(source):
    headers = (line for line in source.splitlines() if line.lstrip().startswith("class "))
    return any("Spec" in header or "Manager" in header for header in headers)


def _names_bound_by(statement):
    match statement:
        case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
            return [statement.name]
        case ast.AnnAssign(target=ast.Name(id=name)) | ast.Assign(targets=[ast.Name(id=name)]):
            return [name]
        # `vllm.envs` declares its variables only for a type checker.
        case ast.If(test=ast.Name(id="TYPE_CHECKING"), body=body, col_offset=0):
            return [node.target.id for node in body if isinstance(node, ast.AnnAssign)]
        case ast.ImportFrom(names=aliases):
            return [alias.asname or alias.name for alias in aliases]
    return []


def _folder_of(package):
    if package == "vllm_ascend":
        return VLLM_ASCEND_WHEEL / package
    return Path(find_spec(package).origin).parent


@functools.cache
def _parse(path):
    return ast.parse(path.read_text())


def _release(text):
    return tuple(map(int, text.split(".")))
