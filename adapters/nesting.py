"""Flattening the caller's lists, tuples and dicts, in bounded time and without recursion."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from kvscrub.adapters.errors import InvalidValueError, describe

MAX_DEPTH = 1000
# A list counts each time that it appears: 30 lists that each hold the next twice are 2^30 entries.
MAX_ENTRIES = 1 << 18


class _Path(NamedTuple):
    """Shares its start with other paths, so that no name is built for a nesting that is refused."""

    parent: "_Path | None"
    key: object


def flatten(root: object, name: str) -> Iterator[tuple[str, object]]:
    """Yield all that is neither a container nor None, in order, with names such as `name[0]`."""
    for path, leaf in _find_leaves(root, name):
        yield _spell(name, path), leaf


def _find_leaves(root: object, name: str) -> list[tuple[_Path | None, object]]:
    if (children := _children_of(root)) is None:
        return [] if root is None else [(None, root)]
    leaves: list[tuple[_Path | None, object]] = []
    stack: list[tuple[object, _Path | None, Iterator[tuple[object, object]]]]
    stack, parents, entries = [(root, None, children)], {id(root)}, 0
    while stack:
        container, container_path, remaining = stack[-1]
        for key, node in remaining:
            if (entries := entries + 1) > MAX_ENTRIES:
                raise InvalidValueError(f"{name} has more than {MAX_ENTRIES:,} entries")
            if node is None:
                continue
            path = _Path(container_path, key)
            if (children := _children_of(node)) is None:
                leaves.append((path, node))
                continue
            if id(node) in parents:
                raise InvalidValueError(f"{_spell(name, path)} contains itself")
            if len(stack) == MAX_DEPTH:
                raise InvalidValueError(f"{name} is nested more than {MAX_DEPTH:,} deep")
            stack.append((node, path, children))
            parents.add(id(node))
            break
        else:
            stack.pop()
            parents.remove(id(container))
    return leaves


def _children_of(node: object) -> Iterator[tuple[object, object]] | None:
    if isinstance(node, list | tuple):
        return enumerate(node)
    return iter(node.items()) if isinstance(node, Mapping) else None


def _spell(name: str, path: _Path | None) -> str:
    subscripts = []
    while path is not None:
        subscripts.append(f"[{describe(path.key)}]")
        path = path.parent
    return name + "".join(reversed(subscripts))
