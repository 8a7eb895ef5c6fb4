"""Fused activation, conditioning, masks and frozen layers, against the formulas they replace."""

import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import ddpnorm

from .. import backends
from ..support import (
    FLOATS,
    activate,
    assert_as_accurate,
    assert_identical,
    assert_same,
    channels_last,
    gradients,
    randomize,
    snapshot,
    textbook_batch_norm,
)

ACTIVATIONS = ["relu", "leaky_relu", "silu", "relu6", "hardswish", "gelu", "identity"]
MODES = pytest.mark.parametrize("training", [True, False], ids=["train", "eval"])
LAYOUTS = pytest.mark.parametrize(
    "layout", [torch.clone, channels_last], ids=["planar", "channels_last"]
)
SHAPES = [(3, 5, 3, 7), (2, 40, 33, 32), (70, 9, 1, 1)]


def doubles(*shape):
    return torch.randn(shape, dtype=torch.float64)


def run(function, module, inputs, grad):
    """Everything that a forward and a backward give. `function` is called on the inputs."""
    device = next(iter(module.state_dict().values())).device
    inputs = [input.detach().to(device).requires_grad_() for input in inputs]
    output = function(*inputs)
    output.backward(grad.to(device, output.dtype))
    grads = {f"grad {name}": value for name, value in gradients(module).items()}
    grads.update({f"grad input {i}": input.grad for i, input in enumerate(inputs)})
    return {"output": output, **grads, **module.state_dict()}


def third_derivative(function, input):
    value = function(input)
    for _ in range(3):
        (value,) = torch.autograd.grad(value.sin().sum(), input, create_graph=True)
    return value


def unfused(torchs, activation, slope=0.2):
    return lambda input, residual=0: activate(torchs(input) + residual, activation, slope)


def fused_twin(torchs, activation, device):
    layer = ddpnorm.BatchNormAct2d(
        torchs.num_features, dtype=torchs.weight.dtype, activation=activation, negative_slope=0.2
    )
    layer.load_state_dict(torchs.state_dict())
    return layer.train(torchs.training).to(device)


@backends.on(backends.ALL)
@MODES
@LAYOUTS
@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("operands", [1, 2], ids=["alone", "residual"])
def test_fused_activation(device, training, layout, activation, operands):
    for shape in SHAPES:
        torchs = randomize(nn.BatchNorm2d(shape[1]).double()).train(training)
        layer, grad = fused_twin(torchs, activation, device), doubles(*shape)
        inputs = [layout(doubles(*shape)), 3 * doubles(*shape)][:operands]
        assert_same(
            run(layer, layer, inputs, grad), run(unfused(torchs, activation), torchs, inputs, grad)
        )


@backends.on(backends.ALL)
@LAYOUTS
@pytest.mark.parametrize("dtype", [t for t in FLOATS if t != torch.float64], ids=str)
@pytest.mark.parametrize("activation", ["silu", "relu6", "hardswish", "gelu"])
@pytest.mark.parametrize("operands", [1, 2], ids=["alone", "residual"])
def test_fused_is_as_accurate_as_torchs(device, layout, dtype, activation, operands):
    torchs = randomize(nn.BatchNorm2d(37))
    torchs.weight.data *= 3  # to reach every kink
    inputs = [layout((torch.randn(6, 37, 5, 9) * scale).to(dtype)) for scale in (1, 4)]
    inputs[1][0, :, 0, :2] = torch.tensor([-200, 200])  # where exp overflows
    grad, exact = (torch.randn(6, 37, 5, 9) + 1).to(dtype), copy.deepcopy(torchs).double()
    layer, inputs = fused_twin(torchs, activation, device), inputs[:operands]
    assert_as_accurate(
        run(layer, layer, inputs, grad),
        run(unfused(torchs, activation), torchs, inputs, grad),
        run(unfused(exact, activation), exact, [input.double() for input in inputs], grad),
        dtype,
    )


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_fused_higher_derivatives(device, activation):
    torchs, input = randomize(nn.BatchNorm2d(3).double()), doubles(3, 3, 2, 2).requires_grad_()
    layer = fused_twin(torchs, activation, device)

    def exact(x):
        return activate(textbook_batch_norm(x, torchs.weight, torchs.bias) + x, activation, 0.2)

    actual = third_derivative(lambda x: layer(x.to(device), x.to(device)), input)
    assert_same(actual, third_derivative(exact, input))


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_an_activation_does_not_hide_an_overflow(device, activation):
    input = torch.randn(4, 2, 6, 6)
    input[0, 0, 0, 0] = torch.inf
    output = ddpnorm.BatchNormAct2d(2, device=device, activation=activation)(input.to(device))
    assert output[:, 0].isnan().all() and output[:, 1].isfinite().all()


def test_only_the_residual_needs_a_gradient(device):
    torchs = randomize(nn.BatchNorm2d(3).double()).requires_grad_(False)
    layer, input = fused_twin(torchs, "relu", device).requires_grad_(False), doubles(4, 3, 2, 2)
    residual = doubles(4, 3, 2, 2).requires_grad_()
    outputs = layer(input.to(device), residual.to(device)), unfused(torchs, "relu")(input, residual)
    assert_same(*(torch.autograd.grad(output.sin().sum(), residual) for output in outputs))


def test_a_residual_of_another_precision_is_promoted(device):
    torchs = randomize(nn.BatchNorm2d(3))
    input, residual = torch.randn(4, 3, 2, 2).bfloat16(), torch.randn(4, 3, 2, 2)
    output = fused_twin(torchs, "relu", device)(input.to(device), residual.to(device))
    torch.testing.assert_close(output.cpu(), unfused(torchs, "relu")(input.float(), residual))


def test_fused_silu_keeps_half_as_much_for_the_backward():
    def large_tensors_saved(layer):
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
            layer(torch.randn(4, 3, 8, 8, requires_grad=True))
        return sum(tensor.dim() == 4 for tensor in saved)

    assert large_tensors_saved(nn.Sequential(nn.BatchNorm2d(3), nn.SiLU())) == 2
    assert large_tensors_saved(ddpnorm.BatchNormAct2d(3, activation="silu")) == 1


def conditional_formula(layer, input, cond):
    state = (layer.running_mean, layer.running_var)
    layer.num_batches_tracked += layer.training
    normalized = F.batch_norm(input, *state, training=layer.training)
    return normalized * (1 + layer.gain(cond)[..., None, None]) + layer.shift(cond)[..., None, None]


@backends.on(backends.ALL)
@MODES
@LAYOUTS
def test_conditional(device, training, layout):
    for shape in [*SHAPES, (2, 2, 100, 90)]:
        twin = randomize(ddpnorm.ConditionalBatchNorm2d(shape[1], 4).double()).train(training)
        layer, grad = copy.deepcopy(twin).to(device), doubles(*shape)
        inputs = [layout(doubles(*shape)), doubles(shape[0], 4)]
        expected = run(functools.partial(conditional_formula, twin), twin, inputs, grad)
        assert_same(run(layer, layer, inputs, grad), expected)


def test_conditional_higher_derivatives_with_spectral_norm(device):
    layer = ddpnorm.ConditionalBatchNorm2d(3, 3, bias=False).double().to(device)
    ddpnorm.spectral_norm(layer.gain), ddpnorm.parametrizations.spectral_norm(layer.shift)
    twin, input = copy.deepcopy(layer), doubles(3, 3, 2, 2).to(device).requires_grad_()

    def exact(x):
        cond = x.mean((2, 3))[:, None, None]
        return textbook_batch_norm(x) * (1 + twin.gain(cond).movedim(3, 1)) + twin.shift(
            cond
        ).movedim(3, 1)

    actual = third_derivative(lambda x: layer(x, x.mean((2, 3))), input)
    assert_same(actual, third_derivative(exact, input))


def on_real_values(torchs, mask, input):
    """Torch's batch norm on a [real values, channels] matrix."""
    output = torch.zeros_like(input).movedim(1, -1).clone()
    output[mask] = torchs(input.movedim(1, -1)[mask])
    return output.movedim(-1, 1)


@backends.on(backends.ALL)
@MODES
@LAYOUTS
def test_mask(device, training, layout):
    for shape in [*SHAPES, (9, 4), (3, 2, 9000), (2, 3, 4, 5, 2)]:
        torchs = randomize(nn.BatchNorm1d(shape[1], momentum=None).double()).train(training)
        layer = ddpnorm.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(torchs)).to(device)
        mask = torch.rand(shape[0], *shape[2:]) < 0.7
        mask[0] = False  # whole tiles of padding, and none real where a kernel would look first
        input, grad = ((doubles(*shape) + mean).where(mask[:, None], torch.nan) for mean in (50, 0))
        given = (mask if len(shape) % 2 else mask[:, None]).to(device)
        actual = run(functools.partial(layer, mask=given), layer, [layout(input)], grad)
        expected = run(functools.partial(on_real_values, torchs, mask), torchs, [input], grad)
        assert_same(actual, expected)


def test_masked_higher_derivatives_ignore_nan(device):
    layer, mask = randomize(ddpnorm.BatchNorm1d(2).double()), torch.rand(4, 5) < 0.6
    input = doubles(4, 2, 5).where(mask[:, None], torch.nan).requires_grad_()
    exact = functools.partial(
        textbook_batch_norm, weight=layer.weight.detach().clone(), bias=layer.bias.detach().clone()
    )
    actual = third_derivative(lambda x: layer.to(device)(x.to(device), mask.to(device)), input)
    assert_same(actual, third_derivative(functools.partial(on_real_values, exact, mask), input))


@pytest.mark.parametrize("real", [0, 1])
def test_too_few_real_values_change_nothing(device, real):
    layer = randomize(ddpnorm.BatchNorm1d(3, device=device).double())
    before, mask = snapshot(layer), (torch.arange(8) < real).view(2, 4).to(device)
    result = run(functools.partial(layer, mask=mask), layer, [doubles(2, 3, 4)], doubles(2, 3, 4))
    assert_identical(layer.state_dict(), before)
    assert_identical(result["output"], layer.bias[:, None] * mask[:, None])
    assert_same(result["grad input 0"], torch.zeros(2, 3, 4).double())
    assert not result["grad weight"].any()


@LAYOUTS
def test_frozen_loads_a_batch_norm_and_is_its_eval_mode(device, layout):
    torchs, layer = (
        randomize(nn.BatchNorm2d(5, eps=0.1).double()),
        ddpnorm.FrozenBatchNorm2d(5, 0.1),
    )
    layer.double().to(device).load_state_dict(torchs.state_dict())
    assert list(layer.state_dict()) == ["weight", "bias", "running_mean", "running_var"]
    assert not list(layer.parameters())
    input = layout(doubles(3, 5, 2, 4)).requires_grad_()
    outputs = layer.train()(input.to(device)), torchs.eval()(input)
    for buffer in layer.buffers():
        buffer.add_(1)  # as a broadcast would
    assert_same(*outputs)
    assert_same(*(torch.autograd.grad(output.sin().sum(), input) for output in outputs))


IMAGES = torch.ones(2, 3, 4, 4)


@pytest.mark.parametrize(
    ("make", "arguments", "exception", "message"),
    [
        (ddpnorm.BatchNorm2d, (IMAGES, torch.ones(2, 4, 4)), TypeError, "mask .*torch.bool"),
        (ddpnorm.BatchNorm2d, (IMAGES, [True]), TypeError, "mask .* got list"),
        (ddpnorm.BatchNorm2d, (IMAGES, IMAGES > 0), ValueError, r"mask .* got \(2, 3, 4, 4\)"),
        (ddpnorm.BatchNorm2d, (IMAGES, IMAGES[:1, 0] > 0), ValueError, "mask .* shape"),
        (
            ddpnorm.BatchNorm2d,
            (IMAGES, IMAGES[:, 0].to("meta") > 0),
            RuntimeError,
            "mask .* device",
        ),
        (ddpnorm.BatchNormAct2d, (IMAGES, IMAGES[:1]), RuntimeError, "residual .* shape"),
        (ddpnorm.BatchNormAct2d, (IMAGES, IMAGES.double()), RuntimeError, "residual .* dtype"),
        (ddpnorm.BatchNormAct2d, (IMAGES, 0), TypeError, "residual .* got int"),
        (ddpnorm.BatchNormAct2d, (IMAGES[0],), ValueError, "4D input"),
        (ddpnorm.FrozenBatchNorm2d, (IMAGES[:, :2],), RuntimeError, "shape"),
        (None, (IMAGES, torch.ones(1, 6)), ValueError, r"cond .* \(2, 6\), but got \(1, 6\)"),
        (None, (IMAGES, torch.ones(2, dtype=torch.long)), TypeError, "cond .* got torch.int64"),
        (None, (IMAGES, torch.ones(2, 6).double()), RuntimeError, "cond .* got torch.float64"),
        (None, (IMAGES[:, :2], torch.ones(2, 6)), RuntimeError, "3 channels, but got 2"),
        (None, (IMAGES.double(), torch.ones(2, 6)), RuntimeError, "cond .* torch.float64"),
        (None, (IMAGES[:1, :, :1, :1], torch.ones(1, 6)), ValueError, "more than 1 value"),
    ],
)
def test_bad_arguments_are_named_and_change_nothing(make, arguments, exception, message):
    layer = make(3) if make else ddpnorm.ConditionalBatchNorm2d(3, 6)
    if make is None:
        ddpnorm.spectral_norm(layer.gain)
    before = snapshot(layer)
    with pytest.raises(exception, match=message):
        layer(*arguments)
    assert_identical(layer.state_dict(), before)


@pytest.mark.parametrize("option", [{"activation": "tanh"}, {"negative_slope": float("nan")}])
def test_bad_options_are_named(option):
    with pytest.raises(ValueError, match=f"expected {next(iter(option))}"):
        ddpnorm.BatchNormAct2d(3, **option)
