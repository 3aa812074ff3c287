"""Walks from the script's variables to all the state that they reach, and describes it as plain data.

The result is a graph of `Node`s. It is compared with a *baseline*, the same walk at the first step. What has
not changed since is a setting: a path, a process id or a learning rate. A landing leaves those as the new
process has set them.
"""

from __future__ import annotations

import os
import sys
import zlib
from collections import deque
from types import FrameType, GeneratorType
from typing import Any, NamedTuple

from ..model import fingerprints
from . import memory, objects, randomness
from .memory import Memory
from .objects import ATOM, BYTES, OBJECT, OPAQUE, PLAIN, RANDOM, SEQUENCE, VIEW

VALUES = "values"  # a sequence of plain values
DATA = "data"  # a collection that has not changed, and is not looked into
LARGE = 2**20  # bytes; a storage of that size is left out while it does not change
_MANY, _MANY_TENSORS = 1000, 20_000  # a longer collection is a data set, unless it changes
DATA_FROM = 16  # a list of that many numbers is data, such as a split, rather than a setting
_LARGEST_OUTPUT = 2**26  # bytes; a larger result of a forward pass is taken to be done with
_DEPTH = 40
_MOST_NODES = 500_000


class TooMuch(Exception):
    """The script's state has too many objects to be walked."""


class Node(NamedTuple):
    """One object.

    Each member is `[name, has_changed, value]`. The value is a plain one, `[index]` for another node, or
    missing for a text that has not changed or may be a secret.
    """

    kind: str
    type: str
    data: Any = None
    members: list[list[Any]] = []


class Storage(NamedTuple):
    """One `Memory`."""

    size: int
    device: str
    checksum: int | None  # given only if some storage had this content at the baseline
    is_untouched: bool = False  # it was this very storage

    @property
    def is_stored(self) -> bool:
        return self.checksum is None or self.size < LARGE


class Baseline(NamedTuple):
    """What a walk saw. It keeps no object alive."""

    members: dict[Any, dict[str, Any]]  # by `_holder_key`: each member's value, or its id and type
    collections: dict[int, int]  # by id: a hash of the elements
    contents: set[tuple[int, int]]  # the sizes and checksums of the storages that no optimizer updates
    storages: dict[Any, tuple[int, int]]  # the same, by `Memory.key`

    def has_moved(self, holder: Any, name: str, value: Any) -> bool:
        """Whether that member had another value."""
        token = self.members.get(_holder_key(holder), {}).get(name, _token(value))
        return type(token) is not type(_token(value)) or token != _token(value)

    def token(self, holder: Any, name: str) -> Any:
        return self.members.get(_holder_key(holder), {}).get(name, ())

    def had(self, holder: Any, name: str, value: Any) -> bool:
        """Whether that member existed, with this value."""
        return name in self.members.get(_holder_key(holder), {}) and not self.has_moved(holder, name, value)

    def had_values(self, sequence: Any) -> bool:
        return id(sequence) in self.collections and not self.has_other_values(sequence)

    def forget(self, holder: Any, name: str) -> None:
        """Make that member count as changed, even when it comes to have its first value here again."""
        self.members.get(_holder_key(holder), {})[name] = ()

    def has_other_values(self, sequence: Any) -> bool:
        items = objects.items_of(sequence)
        is_plain = set(map(type, items)) <= PLAIN
        return id(sequence) in self.collections and not (
            is_plain and self.collections[id(sequence)] == hash(tuple(items))
        )


def _holder_key(holder: Any) -> Any:
    """A function that is called once an epoch has a new frame each time, but the same settings."""
    return holder.f_code if type(holder) is FrameType else id(holder)


def _token(value: Any) -> Any:
    if type(value) in PLAIN:
        return value
    return objects.encode_atom(value) if objects.kind_of(value) == ATOM else id(value), id(type(value))


class Capture:
    """One walk. Without a `baseline`, it serves only to make one."""

    def __init__(
        self, roots: dict[str, Any], optimizers: list[Any], baseline: Baseline | None = None
    ) -> None:
        self.seen = Baseline({}, {}, set(), {})
        self.nodes: list[Node] = []
        self.storages: list[Storage] = []
        self.memories: list[Memory] = []
        self.trained = {
            place[0].key: place[0].size for place in map(memory.locate, _trained(optimizers)) if place
        }
        self._baseline = baseline
        self._objects: list[Any] = []
        self._indexes: dict[Any, int] = {}  # of the nodes by id, and of the storages by key
        self._secrets = {*os.environ.values(), *sys.argv}
        # An object is new only if no unchanged member leads to it, so those are followed first.
        self._old: deque[tuple[int, int]] = deque()
        self._new: deque[tuple[int, int]] = deque()
        self.roots = {name: self._refer(root, False, 0) for name, root in roots.items()}
        done: set[int] = set()
        while self._old or self._new:
            is_new = not self._old
            index, depth = (self._old or self._new).popleft()
            if index not in done:
                done.add(index)
                self.nodes[index] = self._describe(self._objects[index], is_new, depth)
        # While these are alive no other object gets their ids. A frame would keep a loader's workers going.
        self._objects = [each for each in self._objects if type(each) not in (FrameType, GeneratorType)]

    @property
    def reaches_all_weights(self) -> bool:
        return self.trained.keys() <= self._indexes.keys()

    def _refer(self, value: Any, has_changed: bool, depth: int) -> int:
        if id(value) not in self._indexes:
            if len(self.nodes) >= _MOST_NODES:
                raise TooMuch(f"its variables lead to more than {_MOST_NODES:,} objects")
            self._indexes[id(value)] = len(self.nodes)
            self._objects.append(value)
            self.nodes.append(Node(OPAQUE, ""))
        (self._new if has_changed else self._old).append((self._indexes[id(value)], depth))
        return self._indexes[id(value)]

    def _describe(self, value: Any, is_new: bool, depth: int) -> Node:
        kind, name = objects.kind_of(value), objects.type_name(type(value))
        if kind == VIEW:
            node = self._view(value, name)
            has_members = node.kind == VIEW and getattr(value, "__dict__", None)
            return node._replace(members=self._members(value, is_new, depth)) if has_members else node
        if kind == BYTES:
            return self._bytes(value, name)
        if kind == RANDOM:
            return Node(kind, name, self._baseline and randomness.state_of(value))
        if kind == ATOM:
            return Node(kind, name, objects.encode_atom(value))
        if kind == OPAQUE or depth > _DEPTH:
            return Node(OPAQUE, name)
        if kind != OBJECT and (whole := self._as_a_whole(value, kind, name, is_new)):
            return whole
        if isinstance(value, set):  # its elements have no order to go by
            return Node(OPAQUE, name)
        return Node(kind, name, _limit_of(value), self._members(value, is_new, depth))

    def _as_a_whole(self, collection: Any, kind: str, name: str, is_new: bool) -> Node | None:
        """The node for a list of plain values, or for a long collection that has not changed."""
        items = objects.items_of(collection)
        types = set(map(type, items))
        is_plain = kind == SEQUENCE and types <= PLAIN
        is_long = len(items) > (_MANY_TENSORS if items and _is_weights(items[0]) else _MANY)
        if not (is_plain or is_long):
            return None
        digest = self.seen.collections[id(collection)] = hash(tuple(items if is_plain else map(id, items)))
        is_same = self._baseline is None or self._baseline.collections.get(id(collection)) == digest
        is_constant = is_same and (is_long or not is_new)
        if is_constant and (len(items) >= DATA_FROM or str in types):
            return Node(DATA, name, numbers_checksum(items) if is_plain and types <= {int, float} else None)
        if is_plain and str in types and not self._secrets.isdisjoint(items):
            return Node(OPAQUE, name)
        return Node(VALUES, name, [items, _limit_of(collection), is_constant]) if is_plain else None

    def _members(self, holder: Any, is_new: bool, depth: int) -> list[list[Any]]:
        key, described = _holder_key(holder), []
        before = self._baseline.members.get(key, {}) if self._baseline and not is_new else {}
        tokens = self.seen.members[key] = {}
        for name, value in objects.members(holder).items():
            token = tokens[name] = _token(value)
            old = before.get(name, ())
            has_changed = self._baseline is not None and (type(old) is not type(token) or old != token)
            if type(value) not in PLAIN:
                described.append([name, has_changed, [self._refer(value, has_changed, depth + 1)]])
            elif type(value) is str and (not has_changed or (len(value) > 7 and value in self._secrets)):
                described.append([name, has_changed])
            else:
                described.append([name, has_changed, value])
        return described

    def _bytes(self, value: Any, name: str) -> Node:
        is_stream = hasattr(value, "getvalue")
        data = value if not is_stream else b"" if value.closed else value.getvalue()
        content = len(data), zlib.crc32(data)
        self.seen.contents.add(content)
        if not data or self._baseline is None or content in self._baseline.contents:
            return Node(DATA, name)
        self.storages.append(Storage(len(data), "cpu", None))
        self.memories.append(Memory.copy_of(data))
        return Node(BYTES, name, [len(self.storages) - 1, value.tell() if is_stream else 0])

    def _view(self, value: Any, name: str) -> Node:
        place = memory.locate(value)
        if place is None or (getattr(value, "grad_fn", None) and place[0].size > _LARGEST_OUTPUT):
            return Node(OPAQUE, name)
        found, view = place
        if found.key not in self._indexes:
            self._indexes[found.key] = len(self.storages)
            self.storages.append(self._storage(found))
            self.memories.append(found)
        return Node(VIEW, name, [self._indexes[found.key], view, getattr(value, "requires_grad", False)])

    def _storage(self, found: Memory) -> Storage:
        if found.key in self.trained:
            return Storage(found.size, found.device, None)
        content = self.seen.storages[found.key] = found.size, found.checksum()
        self.seen.contents.add(content)
        first = self._baseline or self.seen
        checksum = content[1] if content in first.contents else None
        return Storage(found.size, found.device, checksum, first.storages.get(found.key) == content)


def numbers_checksum(numbers: list[Any]) -> int:
    return fingerprints.checksum(numbers[:: len(numbers) // _MANY + 1])


def _trained(optimizers: list[Any]) -> list[Any]:
    """The tensors that are sure to change."""
    owners = [(each, fingerprints.trained(each)) for each in optimizers]
    return [tensor for each, some in owners for tensor in (*some, *fingerprints.state(each, some))]


def _is_weights(item: Any) -> bool:
    torch = sys.modules["torch"]
    return issubclass(type(item), (torch.Tensor, torch.nn.Module))


def _limit_of(collection: Any) -> int | None:
    return collection.maxlen if type(collection) is deque else None
