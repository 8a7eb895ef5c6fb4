"""A simulated module, wrapped so that each call's memory is declared, poisoned and checked."""

import contextlib
import ctypes
import functools
import importlib.util
import mmap
import os
import re
import subprocess
import threading
from typing import NamedTuple

import torch

from ddpnorm.backends.native import NativeCuda

from .build import MODULE

MULTIPROCESSORS = {"A100": 108, "H100": 132, "RTX 4090": 128}

_INPUT, _OUTPUT, _STATE, _SCRATCH = range(4)
_OUTPUTS = {
    "spectral_norm_forward": {"output", "saved"},
    "spectral_norm_backward": {"grad_weight"},
    "batch_norm_statistics": {"moments"},
    "batch_norm_normalize": {"output", "statistics", "affine", "verdict"},
    "batch_norm_gradient_sums": {"sums", "grad_weight", "grad_bias"},
    "batch_norm_input_gradient": {
        "grad_input",
        "grad_residual",
        "grad_weight",
        "grad_bias",
        "verdict",
    },
}
_OUTPUT_STAGE = 2
_ENUMS = {"Packing": ("rows", "columns", "elements"), "Kind": ("plain", "relu", "any")}
_BUFFERS = {"u", "v", "running_mean", "running_var", "batches"}


class _Settings(ctypes.Structure):
    _fields_ = (
        ("seed", ctypes.c_uint64),
        ("last_blocks", ctypes.c_int64),
        ("launch_status", ctypes.c_int32),
        ("dropped_line", ctypes.c_int32),
        ("dropped_file", ctypes.c_char_p),
        ("multiprocessors", ctypes.c_int32),
    )


class Launch(NamedTuple):
    kernel: str
    stream: int
    device: int
    grid: tuple[int, int]
    read: int  # bytes of tensors and scratch
    written: int
    wide: int  # of those, bytes that moved 16 at a time
    backward: int  # bytes of inputs that lie before the same thread's last read there
    barriers: int  # that blocks passed

    @property
    def blocks(self):
        return self.grid[0] * self.grid[1]


class Backend(NativeCuda):
    """The CUDA backend, for CPU tensors."""

    def __init__(self, module, index=0, stream=0):
        super().__init__(module, index)
        self.device, self.stream = torch.device("cpu"), lambda: stream

    def for_reading(self, tensor):
        return tensor  # since a bare address can't be checked

    def run(self, kernel, **fields):
        """Prepare and call one kernel, with tensors for its arrays."""
        arrays = {name: value for name, value in fields.items() if torch.is_tensor(value)}
        dtypes = {name: array.dtype for name, array in arrays.items()}
        self.prepare(kernel, **{**fields, **dtypes})(*arrays.values())


class Device:
    """Stands in for a compiled module. A fault in a kernel is a RuntimeError."""

    def __init__(self, path):
        specification = importlib.util.spec_from_file_location(f"{path.stem}.{MODULE}", path)
        self._module = importlib.util.module_from_spec(specification)
        specification.loader.exec_module(self._module)
        self._path = path
        self._lock = threading.Lock()
        self._log = None
        self._guarded = False
        self.library = ctypes.CDLL(str(path))
        self.library.simulator_settings.restype = ctypes.POINTER(_Settings)
        self.library.simulator_incomplete_output.restype = ctypes.c_char_p
        self._settings = self.library.simulator_settings().contents
        self._settings.seed = int(os.environ.get("DDPNORM_SIMULATOR_SEED", "0"))
        self._settings.multiprocessors = MULTIPROCESSORS["H100"]
        self.targets = self._module.targets
        for kernel in _OUTPUTS:
            setattr(self, kernel, functools.partial(self._prepare, kernel))

    @functools.cached_property
    def kernels(self):
        """The name of every kernel in the module, by address."""
        symbols = subprocess.check_output(["nm", "--demangle", self._path], text=True)
        found = ((line.split()[0], short_names(line)) for line in symbols.splitlines())
        return {int(address, 16): names[0] for address, names in found if names}

    @contextlib.contextmanager
    def record(self):
        """Yields a list that collects each `Launch`."""
        self._log = []
        try:
            yield self._log
        finally:
            self._log = None

    @contextlib.contextmanager
    def configured(self, **settings):
        """Changes fields of `Settings`, in machine.h."""
        previous = {name: getattr(self._settings, name) for name in settings}
        try:
            for name, value in settings.items():
                setattr(self._settings, name, value)
            yield
        finally:
            for name, value in previous.items():
                setattr(self._settings, name, value)

    @contextlib.contextmanager
    def guard_pages(self):
        """Ends every array at an unmapped page, so that an overrun kills the process."""
        self._guarded = True
        try:
            yield
        finally:
            self._guarded = False

    def _prepare(self, kernel, *others, **fields):
        call = getattr(self._module, kernel)(*others, **fields)
        slots = [slot for layer in (fields, *others) for slot in _slots(kernel, layer)]
        return lambda *values: self._call(kernel, call, zip(slots, values, strict=True))

    def _call(self, kernel, call, named):
        (_, scratch), (_, size), *named = named
        with self._lock, contextlib.ExitStack() as cleanup:
            cleanup.callback(self.library.simulator_release)
            cleanup.callback(self._drain_log)
            admitted = {}  # Once each, since the layers of a list share one `saved`.
            for (name, role), value in named:
                if isinstance(value, torch.Tensor) and (name, id(value)) not in admitted:
                    admitted[name, id(value)] = self._admit(name, value, role, cleanup)
            values = [admitted.get((name, id(value)), value) for (name, _), value in named]
            # Hold the kernel to the scratch that it asks for, whatever it was offered.
            if needed := call(None, 0, *values):
                if needed > size:
                    return needed
                scratch = self._admit("scratch", scratch[:needed], _SCRATCH, cleanup)
                assert call(scratch, needed, *values) == 0
            if not self._settings.last_blocks and (
                name := self.library.simulator_incomplete_output()
            ):
                raise RuntimeError(f"{kernel} left part of {name.decode()} unwritten")
        return 0

    def _admit(self, name, tensor, role, cleanup):
        size, original = tensor.nbytes, tensor.data_ptr()
        if not size or not original:
            return tensor
        if self._guarded:
            # Torch aligns what it allocates, and kernels count on that for scratch.
            tensor = before_guard_page(tensor, 16 if role == _SCRATCH else 1)
            if role in (_OUTPUT, _STATE):
                cleanup.callback(_copy, original, tensor, size)
        address = tensor.data_ptr()
        if role in (_OUTPUT, _SCRATCH) and not self._settings.last_blocks:
            ctypes.memset(address, 0xFF, size)  # NaN in every floating type
        elif role == _SCRATCH:
            ctypes.memset(address, 0, size)  # for the blocks that don't run
        unit = 4 if role == _SCRATCH else tensor.element_size()
        arguments = (name.encode(), ctypes.c_size_t(address), ctypes.c_size_t(size), unit, role)
        self.library.simulator_admit(*arguments)
        return tensor

    def _drain_log(self):
        record = (ctypes.c_int64 * 10)()
        while self.library.simulator_take_launch(record):
            if self._log is not None:
                address, stream, device, x, y, *traffic = record
                kernel = self.kernels[address] if address else "copy"
                self._log.append(Launch(kernel, stream, device, (x, y), *traffic))


def short_names(symbol):
    """The kernel's name with its template arguments, in a list, if `symbol` is one's signature."""
    symbol = re.sub(r"\w+::|\(anonymous namespace\)::", "", symbol)
    symbol = re.sub(r"\((Packing|Kind)\)(\d)", lambda m: _ENUMS[m[1]][int(m[2])], symbol)
    pattern = r"^(?:\w+ \w )?(?:void )?(\w+_kernel(?:<[\w<>, ]+>)?)\([\w<> ]+\)$"
    return [name.replace(" ", "") for name in re.findall(pattern, symbol)]


def _slots(kernel, fields):
    """The name and role of each value that a call takes for these fields."""
    state = _BUFFERS if fields.get("training") or fields.get("iterations") else ()
    outputs = {"output"} if fields.get("stage") == _OUTPUT_STAGE else _OUTPUTS[kernel]
    return [
        (name, _OUTPUT if name in outputs else _STATE if name in state else _INPUT)
        for name, value in fields.items()
        if value is None or value is ... or isinstance(value, torch.dtype)
    ]


def _copy(address, tensor, size):
    ctypes.memmove(address, tensor.data_ptr(), size)


def before_guard_page(tensor, alignment):
    """A flat copy of a dense tensor, at the end of a mapping whose next page can't be touched."""
    padded = -(-tensor.nbytes // alignment) * alignment
    usable = -(-padded // mmap.PAGESIZE) * mmap.PAGESIZE
    mapping = mmap.mmap(-1, usable + mmap.PAGESIZE)
    copy = torch.frombuffer(
        mapping, dtype=tensor.dtype, count=tensor.numel(), offset=usable - padded
    )
    guard = ctypes.c_void_p(copy.data_ptr() + padded)
    assert ctypes.CDLL(None).mprotect(guard, mmap.PAGESIZE, 0) == 0
    ctypes.memmove(copy.data_ptr(), tensor.data_ptr(), tensor.nbytes)
    return copy
