"""torch.func and forward-mode differentiation work wherever they do with torch's layers."""

import copy

import pytest
import torch
from torch import func, nn
from torch.autograd import forward_ad

import ddpnorm

from ..support import SPECTRAL_APIS, assert_same, images, randomize, textbook_batch_norm


def loss_of(model):
    return lambda input: model(input).sin().sum()


def with_parameters(model, input):
    buffers = dict(model.named_buffers())
    return lambda parameters: func.functional_call(model, (parameters, buffers), input).sin().sum()


def parameters_of(model):
    return {name: p.detach() for name, p in model.named_parameters()}


def batched_backward(model, input):
    output = model(input)
    grads = torch.stack([output.detach().sin(), output.detach().cos()])
    return torch.autograd.grad(output, [input, *model.parameters()], grads, is_grads_batched=True)


def dual(model, input):
    with forward_ad.dual_level():
        output = model(forward_ad.make_dual(input, input.cos()))
        return tuple(forward_ad.unpack_dual(output))


def ensemble(model, input):
    members = [copy.deepcopy(model) for _ in range(2)]
    next(members[1].parameters()).data.add_(0.5)
    state = func.stack_module_state(members)
    return func.vmap(lambda *state: func.functional_call(model, state, input))(*state), state[1]


def grad_with_buffers_passed_in(model, input):
    def loss(parameters, buffers):
        return func.functional_call(model, (parameters, buffers), input).sin().sum()

    return func.grad(loss)(parameters_of(model), dict(model.named_buffers()))


TRANSFORMS = {
    "grad": lambda model, input: func.grad(loss_of(model))(input),
    "grad_of_parameters": lambda m, input: func.grad(with_parameters(m, input))(parameters_of(m)),
    "grad_with_buffers_passed_in": grad_with_buffers_passed_in,
    "vmap": lambda model, input: func.vmap(model)(torch.stack([input, input.cos()])),
    "per_sample_grads": lambda m, input: func.vmap(func.grad(loss_of(m)))(input[:, None]),
    "jvp": lambda model, input: func.jvp(model, (input,), (input.cos(),)),
    "jvp_of_parameters": lambda m, input: func.jvp(
        with_parameters(m, input), (parameters_of(m),), (parameters_of(m),)
    ),
    "jacrev": lambda model, input: func.jacrev(model)(input),
    "functionalize": lambda model, input: func.functionalize(model)(input),
    "ensemble": ensemble,
    "batched_backward": batched_backward,
    "dual": dual,
}
LAYERS = {
    "batch_norm": lambda: randomize(nn.BatchNorm2d(3)),
    "untracked": lambda: randomize(nn.BatchNorm2d(3, track_running_stats=False)),
    **{api: lambda s=torchs: s(nn.Conv2d(3, 2, 2)) for api, (_, torchs) in SPECTRAL_APIS.items()},
}


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("training", [True, False], ids=["train", "eval"])
@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_gives_torchs_result(transform, layer, training):
    torchs, input = LAYERS[layer]().double().train(training), images(2, size=2)
    model, run = ddpnorm.convert(copy.deepcopy(torchs)), TRANSFORMS[transform]
    try:
        expected = run(torchs, input)
    except RuntimeError:
        assert training, "torchs refuses only to update its state"
        pytest.skip("torchs torch can't do this either")
    assert_same(run(model, input), expected)
    assert_same(model.state_dict(), torchs.state_dict())


def test_mixed_higher_derivatives_are_exact():
    model, input = ddpnorm.BatchNorm1d(2, track_running_stats=False).double(), torch.randn(3, 2)
    third = [
        func.jacfwd(func.hessian(loss_of(function)))(input.double())
        for function in (model, textbook_batch_norm)
    ]
    assert_same(*third)
