"""A device that computes on the CPU, and for which the autograd engine starts a thread of its own.

It can't be removed again, so only a process that a test has started may add it.
"""

import functools

import pytest
import torch
from torch.utils import backend_registration
from torch.utils._pytree import tree_map_only

SECOND = "second:0"

_set_up = getattr(backend_registration, "_setup_privateuseone_for_python_backend", None)
needs_second_device = pytest.mark.skipif(not _set_up, reason="this torch can't add one in Python")


class OnSecond(torch.Tensor):
    @staticmethod
    def __new__(cls, values):
        layout = values.shape, values.stride(), values.storage_offset()
        tensor = cls._make_wrapper_subclass(cls, *layout, dtype=values.dtype, device=SECOND)
        tensor.on_cpu = values
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        return _run_on_cpu(operator, *args, **(kwargs or {}))


def _run_on_cpu(operator, *args, device=SECOND, **kwargs):
    inner_args, kwargs = tree_map_only(OnSecond, lambda tensor: tensor.on_cpu, (args, kwargs))
    result = operator(*inner_args, **kwargs)
    if operator.overloadpacket.__name__.endswith("_") and operator.namespace == "aten":
        return args[0]
    return result if str(device) == "cpu" else tree_map_only(torch.Tensor, OnSecond, result)


def _copy(source, target, non_blocking=False):
    target.on_cpu.copy_(source)
    return target


def with_second_device(rank, function, *args):
    """Add the device before a rank's first backward starts the engine's threads, and run it."""
    _set_up("second")
    torch.second.get_amp_supported_dtype = lambda: [torch.float16]  # a checkpoint asks
    for operator in (torch.ops.aten.empty.memory_format, torch.ops.aten.empty_strided.default):
        torch.library.impl(operator.name(), "PrivateUse1", functools.partial(_run_on_cpu, operator))
    torch.library.impl("aten::_copy_from", "PrivateUse1", _copy)
    return function(rank, *args)
