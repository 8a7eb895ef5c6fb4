"""`python -m ddpnorm`: prints the build and the devices, and checks each against the reference.

`python -m ddpnorm check` checks a training script instead.
"""

import platform
import sys

import torch

from . import __version__
from .backends import loader, self_check
from .backends.native import Native
from .backends.selection import open_device, settings


def main() -> int:
    """Print the report. Return 1 if the CPU or a visible GPU would fall back to the reference."""
    print(f"ddpnorm {__version__}, torch {torch.__version__}, Python {platform.python_version()}")
    print(f"backend: {settings.mode}")
    for kind in ("cpu", "cuda"):
        try:
            module = loader.load(kind)
            print(f"{kind} kernels: {', '.join(module.targets())} ({module.__file__})")
        except loader.Unavailable as error:
            print(f"{kind} kernels: none. {error}")

    devices = {-1: f"cpu ({torch.get_num_threads()} threads)"}
    for index in range(torch.cuda.device_count()):
        devices[index] = f"cuda:{index} ({torch.cuda.get_device_name(index)})"
    failed = False
    for index, name in devices.items():
        try:
            print(f"{name}: {_check(index)}")
        except loader.Unavailable as error:
            print(f"{name}: FAILED. {error}")
            failed = True
    return int(failed)


def _check(index: int) -> str:
    backend = open_device(index)
    if index >= 0:
        return "the kernels match the reference"  # opening a GPU checks it
    names = backend.module.targets()
    for instruction_set in range(len(names)):
        self_check.check(Native(backend.module, instruction_set=instruction_set), "cpu")
    return f"the kernels match the reference, using {names[backend.instruction_set]}"


if __name__ == "__main__":
    if sys.argv[1:2] == ["check"]:
        from .check import cli

        sys.exit(cli.main(sys.argv[2:]))
    sys.exit(main())
