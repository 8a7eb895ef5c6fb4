"""Reads the machine code of a compiled kernel: its loops, and what they keep in flight."""

import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ..simulator.device import short_names

THREADS = 2 * 256  # on a multiprocessor: launch.h's kResidentBlocks and kThreads

_DIVISIONS = ("MUFU.RCP", "MUFU.RSQ", "MUFU.SQRT")  # integer ones use these too
_FLOAT64 = re.compile(r"^(DADD|DMUL|DFMA|DSETP)|\.F64|64H")


class Instruction(NamedTuple):
    operation: str
    operands: str

    @property
    def loaded_bytes(self):
        """Of a large tensor, which alone are read through the read-only cache."""
        if not (self.operation.startswith("LDG") and "CONSTANT" in self.operation):
            return 0
        bits = re.search(r"\.[US]?(8|16|64|128)\b", self.operation)
        return int(bits[1]) // 8 if bits else 4

    @property
    def registers(self):
        return [int(number) for number in re.findall(r"\bR(\d+)", self.operands)]

    @property
    def divides(self):
        return self.operation.startswith(_DIVISIONS) or "$__internal" in self.operands

    @property
    def is_float64(self):
        return bool(_FLOAT64.search(self.operation))


class Loop(NamedTuple):
    instructions: list[Instruction]

    @property
    def loaded_bytes(self):
        return sum(instruction.loaded_bytes for instruction in self.instructions)

    @property
    def stores(self):
        return any(each.operation.startswith("STG") for each in self.instructions)

    @property
    def instructions_for_16_bytes(self):
        return len(self.instructions) * 16 / self.loaded_bytes

    @property
    def bytes_in_flight(self):
        """On a multiprocessor. A thread that touches any load's register waits for them all."""
        most = started = 0
        awaited = set()
        for instruction in self.instructions:
            if awaited.intersection(instruction.registers):
                started, awaited = 0, set()
            if size := instruction.loaded_bytes:
                first = instruction.registers[0]
                awaited.update(range(first, first + max(size // 4, 1)))
                started += size
                most = max(most, started)
        return most * THREADS


class Kernel(NamedTuple):
    instructions: list[Instruction]
    loops: list[Loop]  # the innermost of those that read a large tensor


def find_nvdisasm():
    wheels = [f"{entry}/nvidia/cu13/bin" for entry in sys.path]
    found = shutil.which("nvdisasm") or shutil.which("nvdisasm", path=":".join(wheels))
    assert found, 'nvdisasm was not found; run `pip install ".[test]"`'
    return found


def kernels(cubin: Path) -> dict[str, Kernel]:
    listing = subprocess.check_output([find_nvdisasm(), "--print-code", cubin], text=True)
    sections = re.split(r"^\.text\.(\w+):$", listing, flags=re.MULTILINE)[1:]
    names = subprocess.check_output(["c++filt", *sections[::2]], text=True).splitlines()
    return {
        short_names(name)[0]: _kernel(code)
        for name, code in zip(names, sections[1::2], strict=True)
    }


def _kernel(code):
    instructions, labels, spans = [], {}, []
    for label, operation, operands in _lines(code):
        if label:
            labels[label] = len(instructions)
            continue
        instructions.append(Instruction(operation, operands))
        target = re.search(r"\.L_\w+", operands)
        if operation.startswith("BRA") and target and target[0] in labels:
            spans.append((labels[target[0]], len(instructions)))
    spans = [span for span in spans if Loop(instructions[slice(*span)]).loaded_bytes]
    innermost = [
        (begin, end)
        for begin, end in spans
        if not any(begin <= a and b <= end and (a, b) != (begin, end) for a, b in spans)
    ]
    return Kernel(instructions, [Loop(instructions[begin:end]) for begin, end in innermost])


def _lines(code) -> Iterator[tuple[str, str, str]]:
    pattern = r"^(\.L_\w+):|^\s+/\*\w+\*/\s+(?:@!?U?P\w+\s+)?([\w.]+)([^;]*);"
    return re.findall(pattern, code, re.MULTILINE)
