"""The few numbers that each backward sums over ranks, to learn what happened on the others."""

from __future__ import annotations

import zlib

import torch
from torch import Tensor

_FLAGS = ("late", "reentrant", "stepped", "restricted", "new_layout")
# The ranks can tell whether they all hold the same one of these, from its sum and its square's.
_VALUES = ("forwards", "thawed", "layout")
_LIMIT = 1 << 16  # So that the sums are exact in float64.


def checksum(thing: object) -> int:
    """Not zero, which stands for no change."""
    return 1 + zlib.crc32(repr(thing).encode()) % (_LIMIT - 1)


class Tally:
    def __init__(self, used: list[bool], **own: int) -> None:
        self._used = used
        self._own = {name: int(own.get(name, 0)) % _LIMIT for name in (*_FLAGS, *_VALUES)}
        self._own |= {f"{name} squared": self._own[name] ** 2 for name in _VALUES}
        self._totals: dict[str, float] = {}

    def place_on(self, device: torch.device) -> Tensor:
        """The message. The usual one is written by the device, so a CUDA graph can capture it."""
        numbers = [*self._used, *self._own.values()]
        if device.type == "cpu" or not all(self._used):
            on_host = torch.tensor(numbers, dtype=torch.float64, device="cpu")
            self.message = on_host.to(device, non_blocking=True)
            return self.message
        self.message = torch.zeros(len(numbers), dtype=torch.float64, device=device)
        self.message[: len(self._used)].fill_(1)
        for index, value in enumerate(self._own.values(), len(self._used)):
            if value:
                self.message[index].fill_(value)
        return self.message

    def on_device(self, name: str) -> Tensor:
        return self.message[len(self._used) + list(self._own).index(name)]

    def has_news(self) -> bool:
        """Whether this rank has a reason of its own to read the sums."""
        reasons = ("stepped", "restricted", "new_layout", "thawed")
        return not all(self._used) or any(self._own[name] for name in reasons)

    def read(self) -> list[float]:
        """Once the message has been summed. Gives the number of ranks that used each parameter."""
        totals = self.message.tolist()
        self._totals = dict(zip(self._own, totals[len(self._used) :], strict=True))
        return totals[: len(self._used)]

    def __getitem__(self, name: str) -> float:
        return self._totals[name]

    def agrees(self, name: str, ranks: int) -> bool:
        return all(self[key] == ranks * self._own[key] for key in (name, f"{name} squared"))
