"""Notices when frozen weights have to be packed again."""

import operator
import threading
from collections.abc import Collection, Iterator
from typing import Any

import torch


class Frozen:
    """The weights that were packed. Modules of one class share their compiled code, so a call may bring others."""

    def __init__(self, positions: Collection[int]) -> None:
        self.lock, self._positions = threading.Lock(), sorted(positions)
        self.forget()

    def forget(self) -> None:
        self._weights: list[torch.Tensor] = []
        self._counted: list[torch.Tensor] = []  # those that count their updates
        self._versions: list[int] = []

    def _given(self, arguments: list[Any]) -> Iterator[torch.Tensor]:
        return map(arguments.__getitem__, self._positions)

    def _versions_now(self) -> list[int]:
        return list(map(operator.attrgetter("_version"), self._counted))

    def are_among(self, arguments: list[Any]) -> bool:
        are_same = bool(self._weights) and all(map(operator.is_, self._given(arguments), self._weights))
        return are_same and self._versions_now() == self._versions

    def remember(self, arguments: list[Any]) -> None:
        self._weights = list(self._given(arguments))
        self._counted = [weight for weight in self._weights if not weight.is_inference()]
        self._versions = self._versions_now()
