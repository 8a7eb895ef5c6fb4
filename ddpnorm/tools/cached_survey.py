"""Finds the spectral norms that a `cached` block is to compute, and refuses those that it can't."""

from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.nn.utils.parametrize import ParametrizationList

from .._compat import layers
from .._compat.plain_layers import Columns, find_plain
from ..modules.power_iteration import PowerIteration
from ..modules.spectral_hook import SpectralNorm
from ..modules.spectral_parametrization import _SpectralNorm


class Layer(NamedTuple):
    norm: Any
    training: bool
    tensors: tuple[Tensor, ...]  # the parameter, `u` and `v`
    chain: Any  # its list of parametrizations, unless it comes first in that


class Survey:
    """Those that a block around this one hasn't taken. Nothing has changed if this raises.

    If `may_share`, the norms that one call can compute are in `together`. The rest are in `apart`.
    """

    def __init__(self, model: nn.Module, may_share: bool) -> None:
        self._model, self._may_share = model, may_share
        if may_share:
            self.together, others = find_plain(model, SpectralNorm, _SpectralNorm)
        else:
            self.together, others = Columns([], [], [], [], []), list(model.modules())
        self.apart: list[Layer] = []
        for module in others:
            for hook in layers.spectral_hooks(module):
                self._examine_hook(hook, module)
            if type(module) is ParametrizationList:
                self._examine_chain(module)

    def _add(self, norm: Any, training: bool, tensors: tuple[Tensor, ...], chain: Any) -> None:
        if self._may_share and chain is None and norm.convolution is None:
            self.together.norms.append(norm)
            self.together.modes.append(training)
            self.together.tensors.extend(tensors)
        else:
            self.apart.append(Layer(norm, training, tensors, chain))

    def _examine_hook(self, hook: Any, module: nn.Module) -> None:
        if self._is_free(hook, module):
            if hook.name + "_orig" not in layers.own_parameters(module):
                self._refuse(module, "whose weight is pruned or parametrized")
            self._add(hook, module.training, layers.hooked_tensors(module, hook.name), None)

    def _examine_chain(self, chain: ParametrizationList) -> None:
        for index, link in enumerate(layers.children(chain).values()):
            if isinstance(link, layers.StockParametrization) and self._is_free(link, chain):
                if not chain.is_tensor:
                    self._refuse(chain, "whose weight is made from several tensors")
                if (vectors := layers.parametrization_vectors(link)) is not None:
                    original = layers.own_parameters(chain).get("original")
                    tensors = (chain.original if original is None else original, *vectors)
                    self._add(link, link.training, tensors, chain if index else None)

    def _is_free(self, norm: Any, module: nn.Module) -> bool:
        if not isinstance(norm, PowerIteration):
            raise TypeError(
                f"{self._path(module)} has torch's spectral norm, which cached() can't compute. "
                "Call ddpnorm.convert(model) first."
            )
        if layers.is_sharded(module) and not is_dynamo_compiling():
            self._refuse(module, "under FSDP, which gathers its weight only when it is called")
        return norm._cached is None or norm._cached.output is None

    def _refuse(self, module: nn.Module, what: str) -> None:
        raise NotImplementedError(
            f"ddpnorm.cached does not support a spectral norm {what}: {self._path(module)}"
        )

    def _path(self, module: nn.Module) -> str:
        paths = (path for path, each in self._model.named_modules() if each is module)
        return next(paths) or "the model"
