"""Puts a captured state back into the objects that the fast-forward has left.

The saved graph and the live objects are walked side by side. An object is changed in place where it has a
counterpart, since iterators and native code may refer to it. One that has none is built.
"""

from __future__ import annotations

import sys
from collections import deque
from typing import Any, Callable, NamedTuple

from . import clocks, memory, objects, randomness
from .capture import DATA, VALUES, Baseline, Node, Storage, numbers_checksum
from .memory import Memory, View
from .objects import ATOM, BYTES, MAPPING, OBJECT, OPAQUE, PLAIN, RANDOM, SEQUENCE, VIEW
from .scalars import MISSING, Member, Scalars

_HEAP_TYPE = 1 << 9  # the flag of a class that a `class` statement has made


class Mismatch(Exception):
    """The live objects cannot take the saved state."""


class Graph(NamedTuple):
    """A captured state, as it is read back."""

    roots: dict[str, int]
    nodes: list[Node]
    storages: list[Storage]
    content: Callable[[int], bytes]  # of the storage with this index
    clocks: clocks.Spans


class Restorer:
    """One landing.

    `same_command` means that the script has the same arguments, settings and code as when it was captured.
    Only if it has also begun at the same step must all its constants and counters agree.
    """

    def __init__(self, graph: Graph, baseline: Baseline, scalars: Scalars, same_command: bool) -> None:
        self.graph, self.baseline, self.scalars = graph, baseline, scalars
        self.same_command, self.is_strict = same_command, scalars.same_start and same_command
        self._live: dict[int, Any] = {}  # by node: its counterpart
        self._taken: dict[int, Any] = {}  # by id: the objects that are some node's, or part of a data set
        self._records: set[int] = set()  # the ids of what is put back whole: list elements, and what is built
        self._memories: dict[int, Memory] = {}  # by storage
        self._owners: dict[Any, int] = {}  # the storage that each `Memory.key` holds
        self._settled: dict[tuple[int, int], Any] = {}
        self._unfilled: deque[tuple[Node, Any, str]] = deque()

    def run(self, live: dict[str, Any]) -> None:
        """`live` has the roots of the live objects."""
        roots = [(index, live[name], name) for name, index in self.graph.roots.items() if name in live]
        self._pair_unchanged(deque(roots))
        for index, root, name in roots:
            self._settle(index, root, name)
        while self._unfilled:
            self._fill(*self._unfilled.popleft())

    def _fits(self, node: Node, live: Any) -> bool:
        return node.type == objects.type_name(type(live))

    def _pair_unchanged(self, queue: deque[tuple[int, Any, str]]) -> None:
        """Find the counterparts that are certain, before a variable such as `sample` can claim one."""
        done = set()
        while queue:
            index, live, path = queue.popleft()
            node = self.graph.nodes[index]
            if (index, id(live)) in done or not self._fits(node, live):
                continue
            done.add((index, id(live)))
            self._live.setdefault(index, live)
            self._taken[id(live)] = live
            if node.kind == VIEW and (place := memory.locate(live)):
                self._claim(node.data[0], place[0], path)
            elif node.kind == DATA and objects.kind_of(live) != BYTES:
                self._protect(live)
            members = objects.members(live) if node.members else {}
            for name, has_changed, *value in node.members:
                if not has_changed and name in members and value and type(value[0]) is list:
                    queue.append((value[0][0], members[name], _join(path, name)))

    def _protect(self, collection: Any) -> None:
        """Keep a data set's samples from being overwritten through a variable that refers to one."""
        for sample in objects.items_of(collection):
            parts = objects.items_of(sample) if type(sample) in (tuple, list, dict) else ()
            self._taken.update((id(part), part) for part in (sample, *parts) if type(part) not in PLAIN)

    def _resolve(self, index: int, live: Any, path: str, is_record: bool) -> Any:
        """The value for a member that has changed in training."""
        node = self.graph.nodes[index]
        if index in self._live:
            return self._settle(index, self._live[index], path)
        if not self._fits(node, live) or id(live) in self._taken or _has_other_length(node, live):
            if not self._can_build(index, path):
                return live
            live, is_record = self._blank(node), True
        self._records.update([id(live)] * is_record)
        self._live[index] = self._taken[id(live)] = live
        self._live[index] = self._settle(index, live, path)
        return self._live[index]

    def _settle(self, index: int, live: Any, path: str) -> Any:
        """Give `live` the node's state. Returns it, or its replacement where it cannot be changed."""
        node, key = self.graph.nodes[index], (index, id(live))
        if key in self._settled:
            return self._settled[key]
        result = self._settled[key] = live
        if node.kind == VIEW:
            result = self._view(node, live, path)
            self._unfilled.extend([(node, result, path)] if node.members else [])
        elif node.kind == BYTES:
            result = _with_bytes(live, self.graph.content(node.data[0]), node.data[1])
        elif node.kind == RANDOM:
            randomness.set_state(live, node.data)
        elif node.kind == VALUES and (not node.data[2] or self.baseline.has_other_values(live)):
            result = self.scalars.sequence(node.data[0], live, path)
        elif node.kind == DATA and node.data is not None and self.is_strict:
            if numbers_checksum(objects.items_of(live)) != node.data:
                raise Mismatch(f"{path} holds other numbers than it did")
        elif node.kind == SEQUENCE and isinstance(live, tuple):
            result = self._fill(node, live, path)
        elif node.kind in (SEQUENCE, MAPPING, OBJECT):
            self._unfilled.append((node, live, path))
        self._settled[key] = self._settled[index, id(result)] = result
        self._taken.update({id(live): live, id(result): result})
        return result

    def _fill(self, node: Node, holder: Any, path: str) -> Any:
        members = objects.members(holder)
        # An edit may have taken an element out of a list that training does not change.
        is_setting = not (self.same_command or any(member[1] for member in node.members))
        wanted = {}
        for name, has_changed, *saved in node.members:
            live = members.get(name, MISSING)
            if not saved or (is_setting and live is MISSING):
                wanted[name] = live
            elif self._is_scalar(saved[0]):
                # A setting that only the dry steps have changed is put back too.
                has_changed |= live is not MISSING and self.baseline.has_moved(holder, name, live)
                member = Member(holder, name, _join(path, name), self._scalar(saved[0], live), live)
                wanted[name] = self.scalars.member(member, has_changed, id(holder) in self._records)
                if has_changed:
                    self.baseline.forget(holder, name)
            elif has_changed or (live is MISSING and node.kind == SEQUENCE):
                is_record = node.kind == SEQUENCE or id(holder) in self._records
                wanted[name] = self._resolve(saved[0][0], live, _join(path, name), is_record)
            elif self._fits(self.graph.nodes[saved[0][0]], live):
                wanted[name] = self._settle(saved[0][0], live, _join(path, name))
            else:
                wanted[name] = live
        changes = {name: value for name, value in wanted.items() if value is not members.get(name, MISSING)}
        if node.kind == SEQUENCE:
            is_whole = all(value is not MISSING for value in wanted.values())
            has_grown = members.keys() - wanted.keys() - self._names_at_first(holder)
            return (
                objects.refill(holder, list(wanted.values()))
                if is_whole and (changes or has_grown)
                else holder
            )
        objects.assign(holder, changes)
        if node.kind == MAPPING and self.same_command:  # an edit may have added a key
            added = members.keys() - wanted.keys() - self._names_at_first(holder)
            objects.remove(holder, [name for name in added if name[0] != "#"])
        return holder

    def _is_scalar(self, saved: Any) -> bool:
        return type(saved) is not list or self.graph.nodes[saved[0]].kind == ATOM

    def _scalar(self, saved: Any, live: Any) -> Any:
        """The value of a plain member or an atom. It is `live` if the atom's class cannot be found."""
        if type(saved) is not list:
            return saved
        node = self.graph.nodes[saved[0]]
        kind = type(live) if self._fits(node, live) else objects.find_type(node.type)
        return objects.decode_atom(kind, node.data) if kind else live

    def _names_at_first(self, collection: Any) -> Any:
        return self.baseline.members.get(id(collection), {}).keys()

    def unrestored(self) -> str | None:
        """Something that is still as the dry steps have left it, and may be wrong if they went astray."""
        has_table = any(node.type.startswith("pandas") for node in self.graph.nodes)
        return self.scalars.kept or ("a pandas table" if has_table else None)

    def _view(self, node: Node, live: Any, path: str) -> Any:
        index, view = node.data[0], View(*node.data[1])
        storage, place = self.graph.storages[index], None if live is MISSING else memory.locate(live)
        if place and self._claim(index, place[0], path) and place[1] == view:
            return live
        is_unclaimed = live is not MISSING and index not in self._memories
        if is_unclaimed and self._is_left_alone(storage, place[0] if place else None):
            return live
        if isinstance(live, sys.modules["torch"].nn.Parameter):
            raise Mismatch(f"{path} has changed its shape or type")
        if index not in self._memories:
            if not storage.is_stored:
                raise Mismatch(f"{path} holds other data than it did")
            self._claim(index, Memory.allocate(storage.size, storage.device), path, is_blank=True)
        built = view.of(self._memories[index])
        is_parameter = node.type.endswith(":Parameter")
        return sys.modules["torch"].nn.Parameter(built, node.data[2]) if is_parameter else built

    def _is_left_alone(self, storage: Storage, live: Memory | None) -> bool:
        """Whether it is a constant that the new process may rightly have another version of."""
        if storage.checksum is None or self.is_strict:
            return False
        if not storage.is_stored or self.same_command:
            return not storage.is_stored
        if (storage.size, storage.checksum) not in self.baseline.contents:
            return True  # an edit or a remedy has changed it
        # A content such as all ones is common. Only the storage's own past tells a constant from a counter.
        if live is None or not storage.is_untouched:
            return False
        return self.baseline.storages.get(live.key) == (live.size, live.checksum())

    def _claim(self, index: int, live: Memory, path: str, is_blank: bool = False) -> bool:
        """Make `live` hold this storage, unless it has another size or already holds another."""
        storage = self.graph.storages[index]
        if live.key in self._owners or (live.size, live.device) != (storage.size, storage.device):
            return self._owners.get(live.key) == index
        is_right = storage.checksum is not None and not is_blank and live.checksum() == storage.checksum
        if not is_right and (is_blank or not self._is_left_alone(storage, live)):
            if not storage.is_stored:
                raise Mismatch(f"{path} holds other data than it did")
            if not live.is_writable:
                return False
            live.write(self.graph.content(index))
        self._owners[live.key] = index
        self._memories.setdefault(index, live)
        self._taken[id(live)] = live  # or another storage could get its address
        return True

    def _can_build(self, index: int, path: str) -> bool:
        """Whether the node can be made from nothing. Raises if it cannot, and tensors would be lost.

        What a script's own resume has not brought back, it can do without.
        """
        pending, found = [index], {index}
        is_possible, has_tensors = True, False
        while pending:
            node = self.graph.nodes[pending.pop()]
            has_tensors |= node.kind in (VIEW, BYTES)
            is_possible &= _is_buildable(node)
            below = (saved[0] for _, _, *saved in node.members if saved)
            new = {each[0] for each in below if type(each) is list and each[0] not in self._live} - found
            found |= new
            pending += new
        if has_tensors and self.is_strict and not is_possible:
            raise Mismatch(f"the dry steps have not made {path}, and it cannot be built")
        return is_possible

    def _blank(self, node: Node) -> Any:
        kind = objects.find_type(node.type)
        if node.kind == VIEW:
            return MISSING
        if node.kind == BYTES:
            return kind()
        if issubclass(kind, deque):
            return kind(maxlen=node.data[1] if node.kind == VALUES else node.data)
        base: Any = next((base for base in (dict, list, tuple, set) if issubclass(kind, base)), object)
        blank = base.__new__(kind)
        if isinstance(blank, sys.modules["torch"].nn.Module):  # its hooks are not captured
            sys.modules["torch"].nn.Module.__init__(blank)
        return blank


def _is_buildable(node: Node) -> bool:
    if node.kind == VIEW:
        return node.type.endswith((":Tensor", ":Parameter", ":ndarray"))
    is_whole = all(len(member) == 3 and member[0][0] != "#" for member in node.members)
    kind = objects.find_type(node.type)
    if node.kind in (OPAQUE, DATA, RANDOM) or not (is_whole and kind) or kind.__name__ == "defaultdict":
        return False
    # A class with a native base has state that no attribute shows.
    return node.kind != OBJECT or all(base.__flags__ & _HEAP_TYPE for base in kind.__mro__[:-1])


def _has_other_length(node: Node, live: Any) -> bool:
    return node.kind == SEQUENCE and isinstance(live, tuple) and len(live) != len(node.members)


def _with_bytes(live: Any, data: bytes, position: int) -> Any:
    if type(live) is bytearray:
        live[:] = data
    elif type(live) is bytes or live.closed:
        return type(live)(data)
    else:
        live.truncate(live.seek(0))
        live.write(data)
        live.seek(position)
    return live


def _join(path: str, name: str) -> str:
    return f"{path}.{name}".replace("'", "")
