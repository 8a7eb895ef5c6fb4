"""Changes a layer's class in place, and makes the classes that are both someone else's and ours.

The layer stays the same object, so its parameters, its hooks and all references to it survive. In a
derived class, ours comes between a subclass and torch's class. So the subclass's methods still win,
and its `super().forward` is our forward.
"""

from __future__ import annotations

import copyreg
import functools
import inspect
import warnings
from typing import Any, Literal

from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.fx import Proxy
from torch.nn.utils import parametrize

from .._compat.module import TorchBatchNorm, children_of, has_forward_hooks, is_instance_norm
from ..backends.interface import PLAIN, Variant
from ..distributed.replicas import require_module
from ..distributed.sync_layers import GUARD, identify_layers
from .guard import Guard
from .norm_base import NormBase, record_call
from .variants import BatchNormAct2d, check_activation, normalize_and_activate

# Whose forward it has: ours, ours for timm's layer, or its own under a Guard. Pickles hold these.
ForwardKind = Literal["ours", "timm", "guarded"]


def nearest_torch_class(cls: type) -> type:
    return next(base for base in cls.__mro__ if base.__module__.startswith("torch.nn."))


@functools.cache
def derive(original: Any, ours: Any, kind: ForwardKind) -> type:
    """Return a subclass of `original`, with the batch norm `ours` under it unless that is None."""

    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        original.__init__(self, *args, **kwargs)
        if ours is not None and "_key" not in vars(self):
            self._set_up(False, None)
        equip(self)

    def __reduce_ex__(self: Any, protocol: int) -> Any:
        make, arguments, *state = original.__reduce_ex__(self, max(protocol, 2))
        if make is copyreg.__newobj__ and arguments == (derived,):  # type: ignore[attr-defined]
            return blank, (original, ours, kind), *state
        return make, arguments, *state

    @functools.wraps(original.forward, updated=())
    def guarded(self: Any, *args: Any, **kwargs: Any) -> Any:
        return self._ddpnorm_guard.run(self, original.forward, args, kwargs)

    members: dict[str, Any] = {
        "__init__": functools.wraps(original.__init__)(__init__),
        "__reduce_ex__": __reduce_ex__,
        "__module__": __name__,
        "__doc__": original.__doc__,
        "_ddpnorm_recipe": (original, ours, kind),
    }
    if kind != "ours":
        members["forward"] = timm_forward if kind == "timm" else guarded
    if ours is BatchNormAct2d:
        members |= FUSED_ATTRIBUTES
    if (later := getattr(original, "cls_to_become", None)) is not None:  # it is lazy
        later_ours = getattr(ours, "cls_to_become", None)
        is_twin = later_ours is not None and issubclass(later_ours, later)
        members["cls_to_become"] = later_ours if is_twin else derive(later, later_ours, kind)
    between = [cls for cls in getattr(ours, "__mro__", ()) if issubclass(cls, NormBase)]
    bases = (original, *between, nearest_torch_class(original)) if between else (original,)
    derived = type(original)(original.__name__, bases, members)
    return derived


def blank(original: type, ours: type | None, kind: ForwardKind) -> Any:
    """Return an empty instance of a derived class. Pickles name this, as they can't the class."""
    cls: Any = derive(original, ours, kind)
    return cls.__new__(cls)


def equip(module: nn.Module) -> None:
    """Give an instance of a derived class the Guard that its forward needs."""
    if recipe_of(module)[2] == "guarded" and GUARD not in vars(module):
        # An instance norm may call F.batch_norm on a reshaped batch, which is no batch to share.
        vars(module)[GUARD] = Guard(redirects=not is_instance_norm(module))


def recipe_of(module: nn.Module) -> tuple[Any, Any, Any]:
    """Return the arguments that derived the module's class, or Nones."""
    cls = parametrize.type_before_parametrizations(module)
    return getattr(cls, "_ddpnorm_recipe", (None, None, None))


Twins = dict[type, type]  # our class for each of torch's

# A subclass that has one of these means something else by it.
_OUR_NAMES = ("sync", "_key", "_identity", "_set_up", "_take_down", "_tensors", "_normalize")


def convert_batch_norms(
    model: nn.Module, twins: Twins, sync: bool, group: ProcessGroup | None
) -> None:
    stay_local = []
    for path, module in checked_modules(model):
        if isinstance(module, TorchBatchNorm) and not is_ours(module):
            _convert_batch_norm(module, twins)
        if isinstance(module, NormBase) and (sync or module.sync):
            module.sync = True
            module.process_group = module.process_group if group is None else group
            if _finds_its_own_statistics(module):
                stay_local.append(describe_layer(path, module))
    identify_layers(model)
    message = "these seem to compute their statistics by hand, which can't be synchronized"
    warn_about(message, stay_local, stacklevel=4)


def is_ours(module: nn.Module) -> bool:
    return isinstance(module, NormBase) or GUARD in vars(module)


def _convert_batch_norm(module: Any, twins: Twins) -> None:
    cls = parametrize.type_before_parametrizations(module)
    was_synchronized = isinstance(module, nn.SyncBatchNorm)
    names = _OUR_NAMES if was_synchronized else (*_OUR_NAMES, "process_group")
    if not can_change_forward(module) or any(hasattr(module, name) for name in names):
        return
    torchs: Any = nearest_torch_class(cls)
    ours, kind = twins[torchs if torchs in twins else TorchBatchNorm], _kind(cls, torchs)
    if kind == "timm" and can_fuse_activation(module):
        ours = BatchNormAct2d
    become(module, ours if cls is torchs else derive(cls, ours, kind))
    module._set_up(was_synchronized, module.process_group if was_synchronized else None)
    equip(module)


def _kind(cls: Any, torchs: Any) -> ForwardKind:
    if cls.forward is torchs.forward:
        return "ours"
    return "timm" if has_timms_forward(cls) else "guarded"


def _finds_its_own_statistics(module: nn.Module) -> bool:
    original, _, kind = recipe_of(module)
    if kind != "guarded":
        return False
    classes = original.__mro__[: original.__mro__.index(nearest_torch_class(original))]
    functions = [inspect.unwrap(f) for cls in classes for f in vars(cls).values() if callable(f)]
    names = {name for f in functions if inspect.isfunction(f) for name in f.__code__.co_names}
    return names.isdisjoint(("forward", "batch_norm"))


def can_change_forward(module: nn.Module) -> bool:
    """Return False for a module that is scripted or quantized, or whose forward is patched."""
    is_quantized = type(module).__module__.startswith("torch.ao.nn.quantized")
    return not ("forward" in vars(module) or hasattr(module, "original_name") or is_quantized)


def add_guard(module: nn.Module) -> None:
    if not is_ours(module):
        become(module, derive(parametrize.type_before_parametrizations(module), None, "guarded"))
        equip(module)


def become(module: nn.Module, cls: type) -> None:
    if parametrize.is_parametrized(module):  # torch has put a class of its own on top
        cls = type(f"Parametrized{cls.__name__}", (cls,), dict(vars(type(module))))
    module.__class__ = cls


def checked_modules(model: nn.Module) -> list[tuple[str, nn.Module]]:
    require_module(model)
    return list(model.named_modules())


def describe_layer(path: str, layer: object) -> str:
    return f"{path or 'the model itself'} ({type(layer).__name__})"


def warn_about(message: str, names: list[str], stacklevel: int = 3) -> None:
    if names:
        warnings.warn(f"{message}: {', '.join(names)}", stacklevel=stacklevel)


# timm's BatchNormAct2d is a batch norm, then `drop` and `act`. What follows replaces its forward.

_CLASSES = {"relu": nn.ReLU, "leaky_relu": nn.LeakyReLU, "silu": nn.SiLU, "identity": nn.Identity}
_NAMES: dict[type, str] = {cls: name for name, cls in _CLASSES.items()}


def has_timms_forward(cls: type) -> bool:
    owner = next(base for base in cls.__mro__ if "forward" in vars(base))
    return owner.__module__.startswith("timm.") and owner.__name__ == "BatchNormAct2d"


def can_fuse_activation(layer: nn.Module) -> bool:
    own = children_of(layer)
    drop, act = own["drop"], own["act"]
    is_known = type(drop) is nn.Identity and type(act) in _NAMES
    return is_known and not (has_forward_hooks(drop) or has_forward_hooks(act))


def timm_forward(self: Any, input: Tensor, residual: Tensor | None = None) -> Tensor:
    """Run timm's layer. Its children may be replaced or hooked at any time, so each call looks."""
    if isinstance(input, Proxy):
        return record_call(self, input, residual)
    act = children_of(self)["act"]
    if not can_fuse_activation(self):
        return act(self.drop(normalize_and_activate(self, input, residual, PLAIN)))
    name = _NAMES[type(act)]
    variant = Variant(name, act.negative_slope if name == "leaky_relu" else 0.0)
    return normalize_and_activate(self, input, residual, variant)


def _set_activation(self: Any, name: str) -> None:
    check_activation(name)
    self.act = _CLASSES[name]()


def _set_slope(self: Any, slope: float) -> None:
    if isinstance(self.act, nn.LeakyReLU):
        self.act.negative_slope = slope


# The attributes of our BatchNormAct2d, as views of `act`.
FUSED_ATTRIBUTES = {
    "activation": property(lambda self: _NAMES.get(type(self.act)), _set_activation),
    "negative_slope": property(lambda self: getattr(self.act, "negative_slope", 0.01), _set_slope),
}
