"""The few numbers that each backward sums over ranks, to learn what happened on the others."""

import zlib
from typing import NamedTuple

import torch
from torch import Tensor

_LIMIT = 1 << 16  # so that the sums are exact in float64


def checksum(thing: object) -> int:
    """Return a small number that depends on `thing`. It is never 0, which means no change."""
    return 1 + zlib.crc32(repr(thing).encode()) % (_LIMIT - 1)


class Flags(NamedTuple):
    """What was unusual in one rank's backward. Summed, each of the first five counts ranks."""

    late: int = 0  # a gradient came after its parameter's had been sent
    reentrant: int = 0
    stepped: int = 0  # an optimizer stepped inside the backward
    restricted: int = 0  # the first backward with `inputs=`
    new_layout: int = 0  # the buffers have changed in number, shape or type
    # Ranks can tell whether they all hold the same one of these, from its sum and its square's.
    forwards: int = 0
    unfrozen: int = 0  # a checksum of the parameters that have been unfrozen
    layout: int = 0  # a checksum of the buffers' new layout


class StepFlags:
    """The message that ranks sum: whether each parameter was used, `Flags`, and their squares."""

    def __init__(self, used: list[bool], own: Flags) -> None:
        self._used = used
        self.own = Flags(*(int(value) % _LIMIT for value in own))
        self.totals = self._squares = Flags()  # once the message has been read

    def place_on(self, device: torch.device) -> Tensor:
        """Return the message. The device writes the usual one, so a CUDA graph can capture it."""
        numbers = [*self.own, *(value**2 for value in self.own)]
        if device.type == "cpu" or not all(self._used):
            on_host = torch.tensor([*self._used, *numbers], dtype=torch.float64, device="cpu")
            self._message = on_host.to(device, non_blocking=True)
            return self._message
        start = len(self._used)
        self._message = torch.zeros(start + len(numbers), dtype=torch.float64, device=device)
        self._message[:start].fill_(1)
        for index, value in enumerate(numbers, start):
            if value:
                self._message[index].fill_(value)
        return self._message

    def ranks_with_new_layout(self) -> Tensor:
        """Return that total without reading it."""
        return self._message[len(self._used) + Flags._fields.index("new_layout")]

    def has_news(self) -> bool:
        """Return whether this rank has a reason of its own to read the sums."""
        own = self.own
        return not all(self._used) or any(
            (own.stepped, own.restricted, own.new_layout, own.unfrozen)
        )

    def read(self) -> list[float]:
        """Read the summed message, and return how many ranks used each parameter."""
        numbers = self._message.tolist()
        start, count = len(self._used), len(Flags._fields)
        self.totals = Flags(*map(int, numbers[start:-count]))
        self._squares = Flags(*map(int, numbers[-count:]))
        return numbers[:start]

    def all_agree_on(self, name: str, ranks: int) -> bool:
        own, total, squares = (getattr(f, name) for f in (self.own, self.totals, self._squares))
        return total == ranks * own and squares == ranks * own**2
