"""Walk and rebuild nested dicts, lists and tuples."""

import copy
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any, TypeAlias

KeyPath: TypeAlias = tuple[Hashable, ...]
_Replace: TypeAlias = Callable[[KeyPath, Any, Any], Any]

CONTAINERS = dict, list, tuple
MISSING: Any = object()


def children(node: Any) -> Mapping[Any, Any]:
    """Return the items of a mapping, list or tuple by their keys. Anything else has none."""
    if isinstance(node, (list, tuple)):
        return dict(enumerate(node))
    return node if isinstance(node, Mapping) else {}


def walk(tree: Any) -> Iterator[Any]:
    """Yield `tree` and everything in it, each object once."""
    stack = [tree]
    seen = set()
    leaf_types = set()  # Asking `Mapping` about each tensor is slow.
    while stack:
        node = stack.pop()
        if id(node) in seen:
            continue
        seen.add(id(node))
        yield node
        if type(node) in leaf_types:
            continue
        if isinstance(node, (list, tuple)):
            stack.extend(node)
        elif isinstance(node, Mapping):
            stack.extend(node.values())
        else:
            leaf_types.add(type(node))


def rebuild(
    tree: Any,
    twin: Any,
    replace: _Replace,
    *,
    into: tuple[type, ...] = CONTAINERS,
) -> Any:
    """Return `tree` with `replace(path, node, twin's node)` in place of each node, parents first.

    It visits only the paths that `twin` has too, so pass `tree` twice to visit all. A container is
    copied if something in it is replaced, and otherwise stays the same object.
    """
    return _rebuild(tree, twin, replace, into, (), ())


def _rebuild(
    node: Any,
    twin: Any,
    replace: _Replace,
    into: tuple[type, ...],
    path: KeyPath,
    parents: tuple[int, ...],
) -> Any:
    # Not a closure: one that calls itself is a cycle, and would keep tensors until a collection.
    node = replace(path, node, twin)
    if not (isinstance(node, into) and isinstance(twin, into)) or id(twin) in parents:
        return node
    own = children(node)
    parents = (*parents, id(twin))
    changed = {}
    for key, twin_child in children(twin).items():
        if key in own:
            child = _rebuild(own[key], twin_child, replace, into, (*path, key), parents)
            if child is not own[key]:
                changed[key] = child
    return updated(node, changed) if changed else node


def updated(container: Any, items: Mapping[Any, Any]) -> Any:
    """Return a copy with these items set. It keeps the class, and a state dict's `_metadata`."""
    result = list(container) if isinstance(container, tuple) else copy.copy(container)
    for key, value in items.items():
        result[key] = value
    if isinstance(container, tuple):
        return getattr(container, "_make", type(container))(result)
    return result


def at(tree: Any, path: KeyPath) -> Any:
    """Return the node at `path`, or `MISSING`."""
    for key in path:
        keys = range(len(tree)) if isinstance(tree, (list, tuple)) else children(tree)
        if key not in keys:
            return MISSING
        tree = tree[key]
    return tree


def with_node(tree: Any, path: KeyPath, node: Any) -> Any:
    """Return `tree` with `node` at `path`. Only the containers on that path are copied."""
    if not path:
        return node
    return updated(tree, {path[0]: with_node(at(tree, path[:1]), path[1:], node)})


def label(path: KeyPath) -> str:
    """Name a place in a state, as `state['agent']['buffer']`."""
    return "state" + "".join(f"[{key!r}]" for key in path)
