"""Other projects' models, after one convert(), against themselves on stock layers in float64."""

import contextlib
import copy

import pytest
import torch
from torch import nn

import ddpnorm

from ..support import assert_same, error, randomise

pytestmark = pytest.mark.outside_models


def step(model, call):
    torch.manual_seed(1)
    output = call(model)
    output.sin().sum().backward()
    grads = [p.grad.flatten() for p in model.parameters() if p.grad is not None]
    state = [buffer.flatten().double() for buffer in model.buffers()]
    return output, torch.cat(grads), torch.cat(state)


def errors(actual, expected):
    return [error(a, b) for a, b in zip(actual, expected, strict=True)]


@pytest.fixture
def float64():
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


def test_a_checkpointed_dgmr_generator(float64):
    from dgmr import DGMR

    stock = DGMR(
        forecast_steps=2, output_shape=64, latent_channels=288, context_channels=96
    ).generator
    model, checkpointed_stock = ddpnorm.convert(copy.deepcopy(stock)), copy.deepcopy(stock)
    radar = torch.rand(2, 4, 1, 64, 64, requires_grad=True)

    def checkpointed(generator):  # as DGMR's training step does
        return torch.utils.checkpoint.checkpoint(generator, radar, use_reentrant=False)

    expected = step(stock, lambda generator: generator(radar))
    with ddpnorm.use_backend("native"):
        assert max(errors(step(model, checkpointed), expected)) < 1e-8
    assert errors(step(checkpointed_stock, checkpointed), expected)[1] > 1e-3


def torchvision_resnet():
    import torchvision

    return torchvision.models.resnet18(num_classes=5)


def timm_resnet():
    import timm

    return timm.create_model("resnetv2_50", num_classes=5, layers=[1, 1, 1, 1])


@pytest.mark.parametrize("make", [torchvision_resnet, timm_resnet])
def test_a_resnet(float64, make):
    stock, input = make(), torch.randn(3, 3, 64, 64)
    model = ddpnorm.convert(copy.deepcopy(stock))
    norms = [m for m in model.modules() if hasattr(m, "running_mean")]
    assert norms and all(type(m).__module__.startswith("ddpnorm") for m in norms)
    if make is timm_resnet:
        model.set_grad_checkpointing()
    for training in (True, False):
        with ddpnorm.use_backend("native"):
            actual = step(model.train(training), lambda m: m(input))
        assert max(errors(actual, step(stock.train(training), lambda m: m(input)))) < 1e-10


@pytest.mark.parametrize(
    ("options", "convertible"),
    [
        ({}, True),
        ({"act_layer": nn.SiLU}, True),
        ({"act_layer": nn.LeakyReLU, "act_kwargs": {"negative_slope": 0.3}}, True),
        ({"apply_act": False, "affine": False}, True),
        ({"act_layer": nn.GELU}, False),
        ({"drop_layer": nn.Dropout}, False),
    ],
)
def test_timms_fused_layer_is_converted_where_that_is_exact(float64, options, convertible):
    from timm.layers import BatchNormAct2d

    stock, input = randomise(BatchNormAct2d(3, **options)).eval(), torch.randn(4, 3, 2, 2)
    with contextlib.nullcontext() if convertible else pytest.warns(match="BatchNormAct2d"):
        layer = ddpnorm.convert(copy.deepcopy(stock))
    assert isinstance(layer, ddpnorm.BatchNormAct2d) == convertible
    assert_same((layer(input), layer.state_dict()), (stock(input), stock.state_dict()))


def test_frozen_batch_norm_is_torchvisions(float64):
    from torchvision.ops import FrozenBatchNorm2d

    stock, layer = randomise(FrozenBatchNorm2d(3, 0.1)), ddpnorm.FrozenBatchNorm2d(3, 0.1)
    layer.load_state_dict(stock.state_dict())
    input = torch.randn(2, 3, 4, 4)
    assert_same((layer(input), layer.state_dict()), (stock(input), stock.state_dict()))
    assert repr(layer) == repr(stock)
