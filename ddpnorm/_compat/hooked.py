"""What `cached` does for every hooked layer in every step, straight from the module's dict.

These make no Python calls, since a few of those cost as much as a small layer's kernels.
"""

from typing import Any

from torch import Tensor, nn

from .layers import MODULE_SETATTR, SHARDED, USUAL_NAMES, StockHook

_ORIGINAL, _U, _V = USUAL_NAMES


def hooks_in(modules: list[nn.Module]) -> list[tuple[Any, nn.Module, bool, Any]]:
    """Each spectral-norm hook, its module, whether that is training, and hooked_tensors().

    The last is None unless the hook is on `weight` and the module itself holds all three.
    """
    found = []
    for module in modules:
        own = module.__dict__
        for hook in own["_forward_pre_hooks"].values():
            if isinstance(hook, StockHook):
                parameters, buffers, tensors = own["_parameters"], own["_buffers"], None
                is_held = _ORIGINAL in parameters and _U in buffers and _V in buffers
                if is_held and hook.name == "weight" and SHARDED not in own:
                    tensors = parameters[_ORIGINAL], buffers[_U], buffers[_V]
                found.append((hook, module, module.training, tensors))
    return found


def set_weight_if_current(
    module: nn.Module, weight: Tensor | None, source: Tensor, stamp: Any, training: bool
) -> bool:
    """Set `module.weight`, if the module plainly is as it was when that was made from `source`."""
    own = module.__dict__
    try:
        is_current = (
            weight is not None
            and own["_parameters"][_ORIGINAL] is source
            and own["training"] == training
            and type(source) is nn.Parameter
            and (source._version, source.data_ptr()) == stamp
            and source.requires_grad == weight.requires_grad
            and type(module).__setattr__ is MODULE_SETATTR
        )
    except (KeyError, RuntimeError, AttributeError):  # the parameter has moved, or has no version
        return False
    if is_current:
        own["weight"] = weight
    return is_current
