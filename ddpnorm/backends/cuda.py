"""Decides, once per GPU, whether the CUDA kernels can be trusted on it."""

import contextlib
from collections.abc import Iterator, Sequence

import torch

from . import loader, self_check
from .loader import Unavailable
from .native import NativeCuda


def open_device(index: int) -> NativeCuda:
    """The backend of a GPU, once it has agreed with the reference there."""
    if torch.version.hip is not None:
        raise Unavailable("the kernels are for NVIDIA GPUs, and this torch is built for ROCm")
    module = loader.load("cuda")
    _check_architecture(module.targets(), *torch.cuda.get_device_capability(index))

    backend = NativeCuda(module, index)
    with torch.cuda.device(index):
        if torch.cuda.is_current_stream_capturing():
            raise loader.NotYet(
                "the kernels can't be checked while a CUDA graph is being captured; "
                "run a warm-up step before the capture"
            )
        try:
            with _synchronising_allowed():
                self_check.check(backend, torch.device("cuda", index))
        except torch.OutOfMemoryError:
            raise  # which says nothing about the kernels
        except RuntimeError as error:
            raise Unavailable(str(error)) from error
    return backend


def _check_architecture(targets: Sequence[str], major: int, minor: int) -> None:
    """Machine code runs on later GPUs of its major version, and PTX on any later GPU."""
    for target in targets:
        kind, number = target.split("_")
        built = divmod(int(number), 10)
        if built <= (major, minor) and (kind == "compute" or built[0] == major):
            return
    raise Unavailable(
        f"the kernels were built for {', '.join(targets)}, and this GPU is sm_{major}{minor}; "
        f"reinstall with TORCH_CUDA_ARCH_LIST={major}.{minor} and --no-cache-dir"
    )


@contextlib.contextmanager
def _synchronising_allowed() -> Iterator[None]:
    """The check reads its results back, which a user's hunt for host syncs shouldn't fail."""
    with contextlib.ExitStack() as restore:
        if mode := torch.cuda.get_sync_debug_mode():
            torch.cuda.set_sync_debug_mode(0)
            restore.callback(torch.cuda.set_sync_debug_mode, mode)
        yield
