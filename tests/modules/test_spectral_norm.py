"""Both spectral norms as modules: torch's behavior, and the faults that they put right."""

import copy
import gc
import io
import weakref

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize
from torch.nn.utils.spectral_norm import SpectralNorm

import ddpnorm

from ..support import SPECTRAL_APIS, assert_identical, assert_same, gradients, snapshot

# A constructor, the options for spectral_norm, and the shape of an input.
MODULES = {
    "linear": (lambda: nn.Linear(5, 3), {}, (2, 5)),
    "dim": (lambda: nn.Linear(5, 3), {"dim": 1, "n_power_iterations": 2}, (2, 5)),
    "bias": (lambda: nn.Linear(5, 3), {"name": "bias"}, (2, 5)),
    "conv1d": (lambda: nn.Conv1d(4, 6, 3, groups=2), {}, (2, 4, 5)),
    "conv3d": (lambda: nn.Conv3d(2, 3, 2), {"eps": 1e-4}, (1, 2, 3, 3, 3)),
    "transposed": (lambda: nn.ConvTranspose2d(4, 3, 2), {}, (2, 4, 3, 3)),
    "embedding": (lambda: nn.Embedding(7, 3), {}, None),
    "gru": (lambda: nn.GRU(3, 4), {"name": "weight_hh_l0"}, (3, 2, 3)),
    "lstm_cell": (lambda: nn.LSTMCell(3, 4), {"name": "weight_ih"}, (2, 3)),
}


def call(module, input):
    output = module(input)
    return output[0] if isinstance(output, tuple) else output


def linear(api, device="cpu", **options):
    return SPECTRAL_APIS[api][0](nn.Linear(5, 3).double().to(device), **options)


def inputs(device="cpu"):
    return torch.randn(2, 5, dtype=torch.float64).to(device)


@pytest.mark.parametrize("api", SPECTRAL_APIS)
@pytest.mark.parametrize("kind", MODULES)
def test_follows_torchs_step_for_step(device, api, kind):
    make, options, shape = MODULES[kind]
    histories = []
    for apply in SPECTRAL_APIS[api]:
        torch.manual_seed(3)
        module = make().double().to(device)
        parameters = set(module.parameters())
        assert apply(module, **options) is module and set(module.parameters()) == parameters
        optimizer = torch.optim.SGD(module.parameters(), lr=0.1)
        history = [snapshot(module)]
        for training in (True, True, False, True):
            input = torch.randn(shape).double() if shape else torch.randint(7, (4,))
            optimizer.zero_grad()
            output = call(module.train(training), input.to(device))
            output.sin().sum().backward()
            optimizer.step()
            history.append((output, gradients(module), snapshot(module)))
        histories.append((history, list(module.state_dict()), module.state_dict()._metadata))
    assert_same(histories[0][0], histories[1][0])
    assert histories[0][1:] == histories[1][1:]


def test_a_parametrization_built_in_eval_iterates_as_torchs_does(device):
    states = []
    for apply in SPECTRAL_APIS["parametrization"]:
        torch.manual_seed(0)
        states.append(apply(nn.Linear(40, 40).double().to(device).eval()).state_dict())
    assert_same(*states)


def test_other_code_recognizes_them():
    hooked, parametrized = linear("hook"), linear("parametrization")
    assert [isinstance(hook, SpectralNorm) for hook in hooked._forward_pre_hooks.values()] == [True]
    assert parametrize.is_parametrized(parametrized, "weight")


def test_the_hooks_weight_is_an_alias_and_then_has_a_graph(device):
    module = linear("hook", device)
    nn.init.constant_(module.weight, 2.0)
    assert (module.weight_orig == 2).all()
    module(inputs(device))
    module.weight[0].sum().backward()
    assert module.weight_orig.grad.abs().sum() > 0


def test_applied_twice():
    with pytest.raises(RuntimeError, match="two spectral_norm hooks"):
        ddpnorm.spectral_norm(linear("hook"))
    stacked = ddpnorm.parametrizations.spectral_norm(linear("parametrization"), target=2.0)
    assert len(stacked.parametrizations.weight) == 2
    assert torch.linalg.matrix_norm(stacked.weight, 2).item() == pytest.approx(2, rel=1e-3)


@pytest.mark.parametrize("api", SPECTRAL_APIS)
@pytest.mark.parametrize("kind", ["linear", "gru"])
def test_a_deep_copy_after_a_forward_is_independent(api, kind):
    make, options, shape = MODULES[kind]
    module, input = SPECTRAL_APIS[api][0](make(), **options), torch.randn(shape)
    call(module, input)
    if api == "parametrization" and kind == "gru":
        with torch.no_grad():  # torch's recurrent layers keep their last weights, graph and all
            call(module, input)
    clone = copy.deepcopy(module)
    before = snapshot(module)
    output = call(clone, input)
    output.sum().backward()
    if api == "hook":
        copy.deepcopy(clone)
    assert_identical(module.state_dict(), before)
    assert all(p.grad is None for p in module.parameters())
    assert all(p.grad is not None for p in clone.parameters())


def test_a_hooked_module_pickles_after_a_forward():
    module, input, file = linear("hook"), inputs(), io.BytesIO()
    module(input)
    torch.save(module, file)
    file.seek(0)
    loaded = torch.load(file, weights_only=False)
    assert_identical(loaded(input), module(input))
    assert_identical(copy.deepcopy(loaded)(input), module(input))


def test_a_hooked_container_can_be_copied():
    module = nn.Sequential()  # it has a length, which a half-built copy can't give
    module.weight = nn.Parameter(torch.randn(3, 3))
    ddpnorm.spectral_norm(module)(None)
    assert_identical(copy.deepcopy(module).weight, module.weight)


def test_a_hooked_module_is_freed_without_the_garbage_collector():
    gc.disable()
    try:
        module = linear("hook")
        module(inputs())
        alive = weakref.ref(module)
        del module
        assert alive() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("apply", SPECTRAL_APIS["hook"])
@pytest.mark.parametrize("frozen", [False, True])
def test_removal_leaves_a_plain_module(apply, frozen):
    module, input = apply(nn.Linear(5, 3).double()).requires_grad_(not frozen), inputs()
    expected = module(input)
    assert ddpnorm.remove_spectral_norm(module) is module
    assert_same(module(input), expected)
    assert module.weight.requires_grad != frozen
    assert sorted(module.state_dict()) == ["bias", "weight"]
    module.load_state_dict(module.state_dict())
    with pytest.raises(ValueError, match="not found"):
        ddpnorm.remove_spectral_norm(module)
    ddpnorm.spectral_norm(module).load_state_dict(module.state_dict())


def test_torchs_removal_works_on_ours():
    hooked, parametrized, input = linear("hook").eval(), linear("parametrization").eval(), inputs()
    expected = hooked(input), parametrized(input)
    nn.utils.remove_spectral_norm(hooked)
    parametrize.remove_parametrizations(parametrized, "weight")
    assert_same((hooked(input), parametrized(input)), expected)
    hooked.load_state_dict(parametrized.state_dict())
    parametrized.load_state_dict(hooked.state_dict())


@pytest.mark.parametrize("name", ["weight", "bias"])
@pytest.mark.parametrize("loader", SPECTRAL_APIS)
@pytest.mark.parametrize("saver", [apply for pair in SPECTRAL_APIS.values() for apply in pair])
def test_loads_any_spectral_norms_checkpoint(saver, loader, name):
    source, input = nn.Sequential(saver(nn.Linear(5, 3).double(), name)), inputs()
    source(input)
    target, checkpoint = nn.Sequential(linear(loader, name=name)), source.state_dict()
    keys = list(checkpoint)
    target.load_state_dict(checkpoint)
    assert_same(target.eval()(input), source.eval()(input))
    assert list(checkpoint) == keys


@pytest.mark.parametrize("api", SPECTRAL_APIS)
def test_torchs_loads_our_checkpoint(api):
    module, torchs, input = linear(api), SPECTRAL_APIS[api][1](nn.Linear(5, 3).double()), inputs()
    torchs.load_state_dict(module.state_dict())
    assert_same(module(input), torchs(input))


def test_a_hook_checkpoint_from_before_v_was_stored_migrates():
    weight = torch.randn(3, 5, dtype=torch.float64)
    old = {"weight_orig": weight, "weight": weight / 2.5, "bias": torch.zeros(3)}
    module = linear("hook").eval()
    module.load_state_dict({**old, "weight_u": module.weight_u.clone()})
    module(inputs())
    assert_same(module.weight, weight / 2.5)


def test_a_parametrization_built_on_a_zero_weight_recovers(device):
    module = nn.Linear(5, 3).to(device)
    nn.init.zeros_(module.weight)
    ddpnorm.parametrizations.spectral_norm(module, n_power_iterations=50)
    nn.init.normal_(module.parametrizations.weight.original)
    assert torch.linalg.matrix_norm(module.weight, 2).item() == pytest.approx(1, rel=1e-3)


def test_a_complex_weight_follows_torchs():
    results = []
    for apply in SPECTRAL_APIS["parametrization"]:
        torch.manual_seed(0)
        module = apply(nn.Linear(5, 3, dtype=torch.complex128))
        output = module(torch.randn(2, 5, dtype=torch.complex128))
        output.abs().sum().backward()
        results.append((output, gradients(module), module.state_dict()))
    assert_same(*results)
