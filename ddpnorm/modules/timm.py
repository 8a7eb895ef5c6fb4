"""Our forward for timm's BatchNormAct2d, which is a batch norm, then `drop` and `act`."""

from typing import Any

from torch import Tensor, nn
from torch.fx import Proxy

from .._compat.module import children_of, has_forward_hooks
from ..backends.interface import PLAIN
from .activations import CLASSES, variant_of
from .norm_base import record_call
from .variants import check_activation, normalize_and_activate

_NAMES: dict[type, str] = {cls: name for name, cls in CLASSES.items()}


def has_timms_forward(cls: type) -> bool:
    owner = next(base for base in cls.__mro__ if "forward" in vars(base))
    return owner.__module__.startswith("timm.") and owner.__name__ == "BatchNormAct2d"


def can_fuse_activation(layer: nn.Module) -> bool:
    own = children_of(layer)
    drop, act = own["drop"], own["act"]
    is_known = type(drop) is nn.Identity and variant_of(act) is not None
    return is_known and not (has_forward_hooks(drop) or has_forward_hooks(act))


def timm_forward(self: Any, input: Tensor, residual: Tensor | None = None) -> Tensor:
    """Run timm's layer. Its children may be replaced or hooked at any time, so each call looks."""
    if isinstance(input, Proxy):
        return record_call(self, input, residual)
    act = children_of(self)["act"]
    if not can_fuse_activation(self):
        return act(self.drop(normalize_and_activate(self, input, residual, PLAIN)))
    return normalize_and_activate(self, input, residual, variant_of(act) or PLAIN)


def _set_activation(self: Any, name: str) -> None:
    check_activation(name)
    self.act = CLASSES[name]()


def _set_slope(self: Any, slope: float) -> None:
    if isinstance(self.act, nn.LeakyReLU):
        self.act.negative_slope = slope


# The attributes of our BatchNormAct2d, as views of `act`.
FUSED_ATTRIBUTES = {
    "activation": property(lambda self: _NAMES.get(type(self.act)), _set_activation),
    "negative_slope": property(lambda self: getattr(self.act, "negative_slope", 0.01), _set_slope),
}
