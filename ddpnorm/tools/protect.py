"""Gives hand-written state the guarantees of our layers."""

from collections.abc import Iterator

from torch import nn
from torch.distributed import ProcessGroup

from .._compat.module import TorchNormBase, own_buffers, spectral_hooks
from ..distributed.sync_layers import GUARD, identify_layers
from ..modules.batch_norm import ModuleT
from ..modules.conversion import describe_layer, warn_about
from ..modules.derived import add_guard, can_change_forward
from ..modules.norm_base import NormBase
from ..modules.spectral_base import PowerIteration
from ..modules.variants import FrozenBatchNorm2d
from .convert import convert_layers


def protect(
    module: ModuleT, *, sync: bool = False, process_group: ProcessGroup | None = None
) -> ModuleT:
    """Give the buffers of `module`, and of each module in it, our guarantees. Returns `module`.

    A forward may update its module's own buffers in any way, in place or by assignment. A
    checkpoint then updates them once and gives the exact gradient, and no later write reaches a
    pending backward. `F.batch_norm` runs on our kernels. Layers that `convert` knows are converted.

    Each call with grad enabled copies the module's buffers twice.

    Args:
        module: Any module. It keeps its keys, and stays an instance of its class.
        sync: Make every batch norm in it train on the joined batch of all ranks.
        process_group: Those ranks. Defaults to all.

    Example:
        >>> class Counting(nn.Module):
        ...     def __init__(self):
        ...         super().__init__()
        ...         self.register_buffer("calls", torch.zeros(()))
        ...
        ...     def forward(self, x):
        ...         self.calls += 1
        ...         return x * self.calls
        >>> layer, x = ddpnorm.protect(Counting()), torch.ones(1, requires_grad=True)
        >>> torch.utils.checkpoint.checkpoint(layer, x, use_reentrant=False).backward()
        >>> layer.calls, x.grad
        (tensor(1.), tensor([1.]))
    """
    left = convert_layers(module, sync, process_group)
    outermost = set(_outermost(module))
    for path, each in list(module.named_modules()):
        if isinstance(each, NormBase | FrozenBatchNorm2d | PowerIteration):
            continue
        has_state = _has_state(each)
        if _can_guard(each) and (has_state or each in outermost):
            add_guard(each)
        elif has_state:
            left.append(describe_layer(path, each))
        settings = vars(each).get(GUARD)
        if settings is not None and settings.redirects and (sync or settings.sync):
            settings.sync = True
            settings.process_group = process_group or settings.process_group
    identify_layers(module)
    warn_about("protect can't reach the code that updates the buffers of these", left)
    return module


def _can_guard(module: nn.Module) -> bool:
    is_wrapper = isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel)
    return can_change_forward(module) and not (
        is_wrapper or type(module).forward is nn.Module.forward
    )


def _outermost(module: nn.Module) -> Iterator[nn.Module]:
    """Yield the outermost modules that can be guarded. Any F.batch_norm runs within one."""
    if _can_guard(module):
        yield module
    else:
        for child in module.children():
            yield from _outermost(child)


def _has_state(module: nn.Module) -> bool:
    """Return whether a module has buffers beside those of our spectral norms."""
    vectors = {hook.name + end for hook in spectral_hooks(module) for end in ("_u", "_v")}
    buffers = own_buffers(module)
    if isinstance(module, TorchNormBase):  # which lists them even if it tracks nothing
        return any(buffer is not None for buffer in buffers.values())
    return any(name not in vectors for name in buffers)
