"""Which GPUs to compile for. An architecture is a number: 86 for compute capability 8.6."""

import re
import warnings
from collections.abc import Collection, Iterator
from typing import NamedTuple

from .ninja import BuildError


class Target(NamedTuple):
    architecture: int
    ptx: bool = False  # which a driver compiles for any later GPU

    def __str__(self) -> str:
        return f"{'compute' if self.ptx else 'sm'}_{self.architecture}"


_DEFAULT = (Target(75, ptx=True), Target(80), Target(90))
# The names that torch allows in TORCH_CUDA_ARCH_LIST, as far back as CUDA 12 goes.
_FAMILIES = {
    "Maxwell": "5.0 5.2+PTX",
    "Maxwell+Tegra": "5.3",
    "Pascal": "6.0 6.1+PTX",
    "Volta": "7.0+PTX",
    "Volta+Tegra": "7.2",
    "Turing": "7.5+PTX",
    "Ampere": "8.0 8.6+PTX",
    "Ampere+Tegra": "8.7",
    "Ada": "8.9+PTX",
    "Hopper": "9.0+PTX",
    "Blackwell": "10.0 10.3 12.0 12.1+PTX",
    "Blackwell+Tegra": "11.0",
    "Rubin": "10.7+PTX",
}
# The kernels use nothing newer than this one's bfloat16 conversions.
_NEWEST_FEATURES = 80


def choose(listed: str, gpus: Collection[int], known: Collection[int]) -> list[Target]:
    """The targets in `listed`, or else the visible `gpus`, or else a default, among `known`.

    Unless they are listed, the newest comes with its PTX, for the generations after it.
    """
    wanted = listed_targets = set(_parse(listed))
    if not wanted:
        newest = max(known)
        wanted = {Target(min(gpu, newest), ptx=gpu > newest) for gpu in gpus} or set(_DEFAULT)
    targets = {target for target in wanted if target.architecture in known}
    if lacking := ", ".join(map(str, sorted(wanted - targets))):
        if not targets:
            raise BuildError(f"this nvcc can't compile for {lacking}; it knows {sorted(known)}")
        warnings.warn(f"skipping {lacking}, which this nvcc lacks", stacklevel=2)
    if not listed_targets:
        targets.add(Target(max(targets).architecture, ptx=True))
    return sorted(targets)


def flags(targets: Collection[Target], known: Collection[int]) -> list[str]:
    """nvcc's options. Targets share their PTX where they can, which is most of the build's time."""
    shared = min((number for number in known if number >= _NEWEST_FEATURES), default=max(known))
    by_source: dict[int, list[str]] = {}
    for target in targets:
        source = target.architecture if target.ptx else min(target.architecture, shared)
        by_source.setdefault(source, []).append(str(target))
    return [
        f"-gencode=arch=compute_{source},code=[{','.join(names)}]"
        for source, names in by_source.items()
    ]


def _parse(listed: str) -> Iterator[Target]:
    for word in listed.replace(";", " ").split():
        if word in _FAMILIES:
            yield from _parse(_FAMILIES[word])
        elif match := re.fullmatch(r"(\d+)\.(\d)[af]?(\+PTX)?", word):
            yield Target(int(match[1] + match[2]))
            if match[3]:
                yield Target(int(match[1] + match[2]), ptx=True)
        elif word != "native":
            raise BuildError(
                f"expected entries such as 8.6 or 9.0+PTX in TORCH_CUDA_ARCH_LIST, but got {word!r}"
            )
