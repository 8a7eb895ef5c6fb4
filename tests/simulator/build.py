"""Compiles CUDA sources with the host compiler, into a module that runs them on the simulator."""

import fcntl
import hashlib
import shutil
import sysconfig
from pathlib import Path

from builder import ninja

MODULE = "_ddpnorm_simulated"
HERE = Path(__file__).parent
KERNELS = ninja.CSRC / "cuda"
BUILD = ninja.ROOT / "build" / f"simulator-{sysconfig.get_config_var('SOABI')}"

_AS_CUDA = [
    *("-x", "c++", "-O2", f"-I{HERE / 'include'}", "-Wno-unknown-pragmas"),
    *("-ffp-contract=off", "-fno-math-errno"),  # the arithmetic of nvcc's --fmad=false
    "-fno-strict-aliasing",  # shared memory holds one type after another
    '-DDDPNORM_ARCHITECTURES="sm_80+sm_90+compute_75"',
]
_WATCHED = ["-fsanitize=thread", "--param=tsan-instrument-func-entry-exit=0"]


def build(name="kernels", replacements=(), flags=()):
    """The path of a module built from csrc/cuda, which is compiled only if it is stale.

    Each file of `replacements` is compiled in place of the one with its name, or else as well.
    """
    sources = {path.name: path for path in (*KERNELS.glob("*.c[up]*"), *replacements)}
    sources = {name: path for name, path in sources.items() if path.suffix != ".cuh"}
    inputs = [*ninja.CSRC.glob("*.*"), *KERNELS.iterdir(), Path(__file__)]
    inputs += [*HERE.rglob("*.h"), *HERE.glob("*.cpp")]
    inputs += [file for path in replacements for file in path.parent.glob("*.[ch]*")]
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sorted(inputs)))
    module = BUILD / f"{name}-{digest.hexdigest()[:16]}.so"

    BUILD.mkdir(parents=True, exist_ok=True)
    if not module.exists():
        with (BUILD / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not module.exists():
                _compile(name, sources.values(), replacements, flags, module)
    return module


def _compile(name, sources, replacements, flags, module):
    units = [ninja.bindings(MODULE, "none")]
    for source in sorted(HERE.glob("*.cpp")):
        units.append(ninja.Unit(source.stem, source, ninja.host_command("-O2")))
    for source in sorted(sources):
        watched = _WATCHED if source.suffix == ".cu" else []
        replaced = source in replacements
        command = ninja.host_command(*_AS_CUDA, *watched, *(flags if replaced else ()))
        units.append(
            ninja.Unit(f"{name}-{source.stem}" if replaced else source.stem, source, command)
        )
    draft = BUILD / "draft.so"
    ninja.build(units, ["-ldl", *flags], BUILD / "objects", draft)
    for stale in BUILD.glob(f"{name}-*.so"):
        stale.unlink()
    shutil.move(draft, module)
