"""How far training has come in its pass over a `DataLoader`."""

from __future__ import annotations

import weakref
from contextlib import suppress
from typing import Any, Callable


class Passes:
    def __init__(self) -> None:
        self._latest: Callable[[], Any] | None = None
        self._training: Callable[[], Any] | None = None  # the iterator that fed the latest backward pass
        self._backwards = 0

    def fetched(self, iterator: Any) -> None:
        self._latest = weakref.ref(iterator)
        if iterator._num_yielded == 1 and (self._training is None or self._training() in (None, iterator)):
            self._backwards = 0

    def trained(self) -> None:
        if self._latest:
            self._training, self._latest = self._latest, None
        self._backwards += 1

    def is_under_way(self) -> bool | None:
        """None where no loader of a known length is in use."""
        if self._training is None:
            return None
        iterator = self._training()
        with suppress(TypeError):
            # A script that fetches one batch ahead has drawn the last one before it trains on it.
            return iterator is not None and (
                iterator._num_yielded < len(iterator) or self._backwards == len(iterator) - 1
            )
        return None
