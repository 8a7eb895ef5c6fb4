"""The CPU module: every kernel, once for each instruction set."""

import platform
from pathlib import Path

from . import ninja

MODULE = "_ddpnorm_cpu"

# Nothing reads errno or the exception flags, and loops vectorize only if the compiler knows that.
_MATH = ["-ffp-contract=fast", "-fno-math-errno", "-fno-trapping-math"]
_AVX2 = ["-mavx2", "-mfma", "-mf16c"]
# Baseline first: of the copies of an inline library function, the linker keeps the first.
_X86_FLAGS = {
    "baseline": ["-O2"],  # few processors need it, and -O3 compiles half as long again
    "avx2": _AVX2,
    "avx512": [*_AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"],
}


def build(directory: Path, output: Path) -> None:
    instruction_sets = _X86_FLAGS if platform.machine() == "x86_64" else {"baseline": []}
    dispatch = ninja.CSRC / "cpu/dispatch.cpp"
    units = [ninja.bindings(MODULE, "cpu"), ninja.Unit("dispatch", dispatch, ninja.host_command())]
    for name, flags in instruction_sets.items():
        command = ninja.host_command("-fopenmp", *_MATH, f"-DDDPNORM_ISA={name}", *flags)
        for source in sorted(set(dispatch.parent.glob("*.cpp")) - {dispatch}):
            units.append(ninja.Unit(f"{source.stem}_{name}", source, command))
    ninja.build(units, ["-fopenmp"], directory, output)
