"""Compiles and links one Python extension with ninja."""

import os
import runpy
import shlex
import shutil
import subprocess
import sysconfig
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import pybind11

ROOT = Path(__file__).resolve().parent.parent
CSRC = ROOT / "csrc"


class BuildError(Exception):
    """A module can't be built here. The message says why."""


@dataclass(frozen=True)
class Unit:
    """One object file. `command` is the compiler and its flags, without input or output."""

    name: str
    source: Path
    command: Sequence[str]


def host_compiler() -> list[str]:
    command = shlex.split(os.environ.get("CXX", "c++"))
    if not shutil.which(command[0]):
        raise BuildError(f"the C++ compiler {command[0]!r} was not found; install one or set CXX")
    return command


def host_command(*flags: str) -> list[str]:
    common = ["-std=c++17", "-O3", "-fPIC", "-fvisibility=hidden", "-Wall", f"-I{CSRC}"]
    return [*host_compiler(), *common, *flags]


def bindings(module: str, device: str) -> Unit:
    """csrc/bindings.cpp as the Python module `module`, stamped with the sources of `device`."""
    fingerprint = runpy.run_path(str(ROOT / "ddpnorm/backends/loader.py"))["fingerprint"]
    command = host_command(
        "-O2",
        f"-I{pybind11.get_include()}",
        f"-I{sysconfig.get_path('include')}",
        f"-DDDPNORM_MODULE={module}",
        f'-DDDPNORM_FINGERPRINT="{fingerprint(CSRC, device)}"',
    )
    return Unit("bindings", CSRC / "bindings.cpp", command)


def build(units: Sequence[Unit], link_flags: Sequence[str], directory: Path, output: Path) -> None:
    """Link `units`, in their order, into `output`. Objects are kept in `directory` for reuse."""
    lines = [
        "rule compile",
        "  command = $compiler -MD -MF $out.d -c $in -o $out",
        "  depfile = $out.d",
        "  deps = gcc",
        "rule link",
        f"  command = {_command(host_compiler())} -shared $in -o $out {_command(link_flags)}",
    ]
    for unit in units:
        lines.append(f"build {unit.name}.o: compile {_path(unit.source)}")
        lines.append(f"  compiler = {_command(unit.command)}")
    lines.append("build module.so: link " + " ".join(f"{unit.name}.o" for unit in units))
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "build.ninja").write_text("\n".join(lines) + "\n")

    jobs = os.environ.get("MAX_JOBS") or str(len(os.sched_getaffinity(0)))
    result = subprocess.run(
        [_ninja(), "-j", jobs], cwd=directory, capture_output=True, text=True, check=False
    )
    if result.returncode:
        raise BuildError(f"compilation failed:\n{(result.stdout + result.stderr)[-4000:]}")
    output.parent.mkdir(parents=True, exist_ok=True)
    output.unlink(missing_ok=True)  # a running process may have the old file mapped
    shutil.copy(directory / "module.so", output)


def _ninja() -> str:
    # An environment that is used without being activated has its scripts off the PATH.
    found = shutil.which("ninja") or shutil.which("ninja", path=sysconfig.get_path("scripts"))
    if not found:
        raise BuildError("ninja was not found; run `pip install ninja`")
    return found


def _command(words: Sequence[str]) -> str:
    return shlex.join(words).replace("$", "$$")


def _path(path: Path) -> str:
    return str(path).replace("$", "$$").replace(" ", "$ ").replace(":", "$:")
