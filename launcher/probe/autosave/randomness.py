"""Reads and sets the state of random generators, as plain data."""

from __future__ import annotations

import json
import random
import sys
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from ...shared.fileio import write_atomically
from .. import call_stack, ranks

if TYPE_CHECKING:
    from ..core import Probe

_LIBRARIES = ("random", "torch", "numpy.random")
_MOST_PROCESSES = 256


def is_generator(kind: type) -> bool:
    numpy = sys.modules.get("numpy.random")
    numpys = [getattr(numpy, name) for name in ("Generator", "RandomState") if hasattr(numpy, name)]
    kinds = (random.Random, sys.modules["torch"].Generator, *numpys)
    return issubclass(kind, kinds) and not issubclass(kind, random.SystemRandom)


def state_of(generator: Any) -> Any:
    if hasattr(generator, "getstate"):
        return generator.getstate()
    if not hasattr(generator, "get_state"):
        return _plain(generator.bit_generator.state)
    if hasattr(generator, "initial_seed"):
        return bytes(generator.get_state().tolist()).hex()
    return _plain(generator.get_state(legacy=False))


def set_state(generator: Any, state: Any) -> None:
    if hasattr(generator, "setstate"):
        generator.setstate((state[0], tuple(state[1]), state[2]))
    elif not hasattr(generator, "set_state"):
        generator.bit_generator.state = state
    elif hasattr(generator, "initial_seed"):
        torch = sys.modules["torch"]
        generator.set_state(torch.tensor(list(bytes.fromhex(state)), dtype=torch.uint8, device="cpu"))
    else:
        generator.set_state(state)


def _plain(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _plain(item) for key, item in state.items()}
    return state.tolist() if hasattr(state, "tolist") else state


def global_generators() -> dict[str, Any]:
    """The generators that the libraries use by default, as far as those are loaded."""
    found = {name: _generator(name) for name in _LIBRARIES if name in sys.modules}
    cuda = sys.modules["torch"].cuda
    devices = cuda.default_generators if cuda.is_initialized() else ()
    return {**found, **{f"cuda:{index}": each for index, each in enumerate(devices)}}


def _generator(library: str) -> Any:
    """The modules `random` and `numpy.random` have a generator's methods themselves."""
    return sys.modules["torch"].default_generator if library == "torch" else sys.modules[library]


def states(generators: dict[str, Any]) -> dict[str, Any]:
    return {name: state_of(generator) for name, generator in generators.items()}


def set_states(generators: dict[str, Any], saved: dict[str, Any]) -> None:
    for name in generators.keys() & saved.keys():
        set_state(generators[name], saved[name])


class FirstState:
    """The random state that the process began with, so that a script without a seed can be repeated.

    It then draws the same split of its data, and the same weights for what it does not train.
    """

    def __init__(self, probe: Probe, repeat: bool) -> None:
        self._states: dict[str, Any] = {}
        self._earlier: dict[str, Any] = {}
        name = None if ranks.is_helper() else _claim_name(probe)
        self._path = name and probe.run_folder.autosaves / "random" / f"{name}.json"
        if self._path:
            with suppress(OSError, ValueError):
                self._earlier = json.loads(self._path.read_bytes()) if repeat else {}
            for library in _LIBRARIES:
                probe.after_import(library, partial(self._note, library))

    def _note(self, library: str, _module: Any) -> None:
        if library in self._earlier:
            set_state(_generator(library), self._earlier[library])
        self._states[library] = state_of(_generator(library))

    def store(self) -> None:
        if self._path and self._states != self._earlier:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(self._path, json.dumps(self._states).encode())
            self._earlier = dict(self._states)


def _claim_name(probe: Probe) -> str | None:
    """A name that no other process of the attempt has, and that its counterpart in the next attempt gets.

    A process that the probe has reached only at `import torch` may have set its seeds by then, so it never
    shares a name with one that was reached at its start.
    """
    spawner = sys.modules.get("multiprocessing.process")
    child = spawner.current_process().name if spawner else "MainProcess"
    has_begun = any(frame.f_globals.get("__name__", "").endswith("main__") for frame in call_stack.frames())
    role = "rank" if probe.claimed else "importer" if has_begun else "script"
    markers = probe.folder.path / "processes"
    markers.mkdir(exist_ok=True)
    for number in range(_MOST_PROCESSES):
        name = f"{role}-{probe.rank}.{''.join(filter(str.isalnum, child))[:40]}.{number}"
        with suppress(FileExistsError):
            (markers / name).touch(exist_ok=False)
            return name
    return None
