"""Comparisons, inputs and independent formulas that several test files share."""

import copy
from unittest import mock

import torch
import torch.nn.functional as F
from torch import nn

import ddpnorm

FLOATS = [torch.float32, torch.float64, torch.bfloat16, torch.float16]
# Each spectral norm, with its twin in torch.
SPECTRAL_APIS = {
    "hook": (ddpnorm.spectral_norm, nn.utils.spectral_norm),
    "parametrization": (
        ddpnorm.parametrizations.spectral_norm,
        nn.utils.parametrizations.spectral_norm,
    ),
}


def error(actual, exact):
    """Relative L2 error."""
    actual, exact = actual.detach().cpu().double(), exact.detach().cpu().double()
    assert actual.shape == exact.shape
    return float((actual - exact).norm() / exact.norm().clamp(min=1e-300))


def assert_same(actual, expected, tolerance=1e-10):
    """For float64 results, or nests of them."""
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance, check_device=False)


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def assert_as_accurate(actual, torchs, exact, dtype):
    """Each result's error is at most twice torch's, or a few ulps of `dtype`."""
    assert actual.keys() == exact.keys()
    for name, value in actual.items():
        limit = max(2 * error(torchs[name], exact[name]), 4 * torch.finfo(dtype).eps)
        assert error(value, exact[name]) <= limit, f"{name}, of shape {tuple(value.shape)}"


def snapshot(module):
    return copy.deepcopy(module.state_dict())


def gradients(module):
    return {name: p.grad for name, p in module.named_parameters()}


def randomize(module):
    """Move a batch norm's parameters and statistics off their defaults, which hide mistakes."""
    with torch.no_grad():
        for tensor in module.state_dict().values():
            if tensor.is_floating_point():
                tensor.copy_(torch.rand(tensor.shape) + 0.5)
    return module


def channels_last(tensor):
    return tensor.movedim(1, -1).contiguous().movedim(-1, 1)


def misaligned(tensor, elements=1):
    """The same values and strides, a few elements into a new allocation."""
    storage = tensor.new_empty(tensor.numel() + elements)
    return storage.as_strided(tensor.shape, tensor.stride(), elements).copy_(tensor)


def textbook_batch_norm(input, weight=None, bias=None, eps=1e-5):
    """Training mode. Unlike torch's, every derivative of this is exact."""
    dims = [0, *range(2, input.dim())]
    centered = input - input.mean(dims, keepdim=True)
    output = (centered / (centered.square().mean(dims, keepdim=True) + eps).sqrt()).movedim(1, -1)
    output = output if weight is None else output * weight
    return (output if bias is None else output + bias).movedim(-1, 1)


def activate(values, name, slope=0.01):
    if name == "leaky_relu":
        return F.leaky_relu(values, slope)
    return values.clone() if name == "identity" else getattr(F, name)(values)


def small_network(spectral_norms=None, batch_norm=None):
    """Both spectral norms and a batch norm, in float64, for images(). Ours by default.

    It counts as loaded, so in eval mode the hook uses its random vectors, as torch's does.
    """
    hook, parametrization = spectral_norms or [ours for ours, _ in SPECTRAL_APIS.values()]
    torch.manual_seed(1)
    model = nn.Sequential(
        hook(nn.Conv2d(3, 4, 3, padding=1, bias=False).double()),
        randomize((batch_norm or ddpnorm.BatchNorm2d)(4).double()),
        nn.Tanh(),
        parametrization(nn.Conv2d(4, 3, 3, padding=1).double()),
    )
    model.load_state_dict(model.state_dict())
    return model


def torchs_network():
    return small_network([torchs for _, torchs in SPECTRAL_APIS.values()], nn.BatchNorm2d)


def images(samples=4, device="cpu", size=5):
    return torch.randn(samples, 3, size, size, dtype=torch.float64).to(device).requires_grad_()


def _conv(norm, **options):
    return lambda: norm(nn.Conv2d(3, 3, 3, padding=1), **options)


def _alone(layer, input):
    return layer(input)


# How to make each layer and variant, and how to call it on three-channel 5x5 images.
EVERY_LAYER = {
    "batch norm": (lambda: ddpnorm.BatchNorm2d(3), _alone),
    "cumulative": (lambda: ddpnorm.SyncBatchNorm(3, momentum=None, affine=False), _alone),
    "masked": (lambda: ddpnorm.BatchNorm2d(3), lambda f, x: f(x, x.amax(1) > 0)),
    "fused": (lambda: ddpnorm.BatchNormAct2d(3, activation="silu"), lambda f, x: f(x, x.sin())),
    "conditional": (
        lambda: ddpnorm.ConditionalBatchNorm2d(3, 3),
        lambda f, x: f(x, x.mean((2, 3))),
    ),
    "frozen": (lambda: ddpnorm.FrozenBatchNorm2d(3), _alone),
    "hook": (_conv(ddpnorm.spectral_norm), _alone),
    "parametrization": (_conv(ddpnorm.parametrizations.spectral_norm, clip=True), _alone),
    "operator norm": (_conv(ddpnorm.spectral_norm, input_size=(5, 5), target=0.5), _alone),
}


def import_monai():
    """MONAI uses a decorator of TorchScript's at import, which torch 2.16 no longer has."""
    with mock.patch.object(torch.jit, "interface", lambda cls: cls, create=True):
        import monai

    return monai
