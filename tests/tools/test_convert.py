"""convert(), revert() and convert_sync_batchnorm()."""

import copy
import pickle
import warnings

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize

import ddpnorm

from ..ranks import run_ranks
from ..support import assert_identical, assert_same, images, snapshot, torchs_network


def mentions_ddpnorm(model):
    hooks = [hook for module in model.modules() for hook in module._forward_pre_hooks.values()]
    return [type(part).__module__.startswith("ddpnorm") for part in (*model.modules(), *hooks)]


def test_converting_and_reverting_keep_the_function_and_the_objects():
    model, torchs, input = torchs_network(), torchs_network(), images()
    objects = [*model.modules(), *model.parameters(), *model.buffers()]
    for change, ours in ((ddpnorm.convert, 3), (ddpnorm.convert, 3), (ddpnorm.revert, 0)):
        assert change(model) is model
        assert sum(mentions_ddpnorm(model)) == ours
        now = [*model.modules(), *model.parameters(), *model.buffers()]
        assert all(a is b for a, b in zip(now, objects, strict=True))
        assert_same(model(input), torchs(input))
        assert_same(model.state_dict(), torchs.state_dict())


def test_a_reverted_model_holds_nothing_of_ours():
    model = nn.Sequential(ddpnorm.spectral_norm(nn.Linear(3, 3)), ddpnorm.BatchNorm1d(3))
    assert b"ddpnorm" in pickle.dumps(model)
    assert b"ddpnorm" not in pickle.dumps(ddpnorm.revert(model))
    assert vars(model[1]).keys() == vars(nn.BatchNorm1d(3)).keys()


@pytest.mark.skipif(
    not hasattr(getattr(torch, "jit", None), "script"), reason="this torch has no torch.jit.script"
)
def test_a_reverted_batch_norm_can_be_scripted():
    layer, input = ddpnorm.revert(ddpnorm.BatchNorm1d(3)).eval(), torch.randn(4, 3)
    assert_identical(torch.jit.script(layer)(input), layer(input))


@pytest.mark.parametrize("change", [ddpnorm.convert, ddpnorm.SyncBatchNorm.convert_sync_batchnorm])
def test_hooks_modes_and_sharing_survive(change):
    shared = nn.BatchNorm1d(3, momentum=None).eval()
    shared.register_forward_hook(lambda module, inputs, output: output * 2)
    shared.weight.requires_grad_(False)
    model, input = nn.Sequential(shared, nn.Sequential(shared)), torch.randn(4, 3)
    expected = model(input)
    change(model)
    assert model[0] is model[1][0] and type(shared).__module__.startswith("ddpnorm")
    assert not shared.training and not shared.weight.requires_grad
    torch.testing.assert_close(model(input), expected)


def test_a_lone_layer():
    assert type(ddpnorm.convert(nn.BatchNorm3d(2))) is ddpnorm.BatchNorm3d
    synchronized = ddpnorm.SyncBatchNorm.convert_sync_batchnorm(nn.BatchNorm3d(2), "group")
    assert type(synchronized) is ddpnorm.SyncBatchNorm and synchronized.process_group == "group"


def test_a_synchronized_layer_stays_so():
    model = nn.Sequential(nn.SyncBatchNorm(3, process_group="own"), nn.BatchNorm2d(3))
    assert [(m.sync, m.process_group) for m in ddpnorm.convert(model)] == [
        (True, "own"),
        (False, None),
    ]
    ddpnorm.convert(model, sync=True)
    assert [(m.sync, m.process_group) for m in model] == [(True, "own"), (True, None)]
    ddpnorm.convert(model, sync=True, process_group="new")
    assert [(type(m), m.process_group) for m in ddpnorm.revert(model)] == [
        (nn.SyncBatchNorm, "new")
    ] * 2


def _first_call_of_a_lazy_layer(rank):
    module = ddpnorm.convert(nn.LazyBatchNorm1d(momentum=1.0), sync=True)
    module(torch.full((2, 3), 2.0 * rank))
    return type(module), module.running_mean.tolist()


def test_a_lazy_layer_is_ours_from_its_first_call():
    assert run_ranks(2, _first_call_of_a_lazy_layer) == [(ddpnorm.BatchNorm1d, [1, 1, 1])] * 2
    assert type(ddpnorm.revert(ddpnorm.convert(nn.LazyBatchNorm2d()))) is nn.LazyBatchNorm2d


def test_a_lazy_layer_loads_a_checkpoint():
    module, state = ddpnorm.convert(nn.LazyBatchNorm1d()), snapshot(nn.BatchNorm1d(3))
    state["running_mean"] += 1
    module.load_state_dict(state)
    assert_identical(module.state_dict(), state)


def test_a_parametrized_batch_norm():
    module = parametrize.register_parametrization(nn.BatchNorm1d(3).double(), "weight", nn.Tanh())
    torchs, input = copy.deepcopy(module), torch.randn(4, 3, dtype=torch.float64)
    assert isinstance(ddpnorm.convert(module), ddpnorm.BatchNorm1d)
    assert_same(module(input), torchs(input))
    assert type(parametrize.remove_parametrizations(module, "weight")) is ddpnorm.BatchNorm1d


class HasItsOwnSync(nn.BatchNorm1d):
    sync = "every epoch"


class Lookalike(nn.Module):
    momentum = 0.1

    def __init__(self):
        super().__init__()
        self.register_buffer("running_var", torch.ones(3))


def test_what_is_left_is_named():
    patched = nn.BatchNorm1d(3)
    patched.forward = torch.relu
    others = (nn.BatchNorm1d(3), nn.InstanceNorm1d(3), nn.LazyInstanceNorm1d())
    model = nn.Sequential(HasItsOwnSync(3), patched, Lookalike(), *others)
    named = r"protect: 0 \(HasItsOwnSync\), 1 \(BatchNorm1d\), 2 \(Lookalike\)$"
    with pytest.warns(UserWarning, match=named):
        ddpnorm.convert(model)
    assert [type(m) for m in model[:2]] == [HasItsOwnSync, nn.BatchNorm1d]
    assert type(model[3]) is ddpnorm.BatchNorm1d and type(model[4]) is nn.InstanceNorm1d


def test_finding_nothing_among_buffers_is_said():
    model = nn.Sequential(nn.Linear(3, 3))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        ddpnorm.convert(model)
    model[0].register_buffer("u", torch.ones(3))
    with pytest.warns(UserWarning, match=r"nothing to convert.*: 0 \(Linear\)$"):
        ddpnorm.convert(model)


def test_reverting_to_local_layers():
    model = nn.Sequential(
        nn.BatchNorm3d(2), nn.SyncBatchNorm(2), nn.Conv2d(2, 3, 1), nn.SyncBatchNorm(3)
    )
    ddpnorm.SyncBatchNorm.convert_sync_batchnorm(model)
    model[1](torch.randn(4, 2))
    model.append(ddpnorm.BatchNorm1d(4, sync=True)).append(ddpnorm.SyncBatchNorm(5))
    with pytest.warns(UserWarning, match=r"which local class.*: 5 \(SyncBatchNorm\)$"):
        ddpnorm.revert(model, sync=False)
    expected = [nn.BatchNorm3d, nn.BatchNorm1d, nn.Conv2d, nn.BatchNorm2d, nn.BatchNorm1d]
    assert list(map(type, model)) == [*expected, nn.SyncBatchNorm]
    assert vars(model[3]).keys() == vars(nn.BatchNorm2d(3)).keys()
    assert b"ddpnorm" not in pickle.dumps(model)


def test_revert_names_what_torch_lacks():
    model = nn.Sequential(
        ddpnorm.BatchNormAct2d(3), ddpnorm.spectral_norm(nn.Linear(3, 3), target=2.0)
    )
    with pytest.warns(UserWarning, match=r": 0 \(BatchNormAct2d\), 1 \(SpectralNorm\)$"):
        ddpnorm.revert(model)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert ddpnorm.convert(model, sync=True)[0].sync


def test_torchs_conversion_leaves_the_variants():
    variants = [ddpnorm.BatchNormAct2d(3), ddpnorm.ConditionalBatchNorm2d(3, 2)]
    variants.append(ddpnorm.FrozenBatchNorm2d(3))
    assert list(nn.SyncBatchNorm.convert_sync_batchnorm(nn.Sequential(*variants))) == variants


def test_only_modules_are_accepted():
    with pytest.raises(TypeError, match=r"expected model to be an nn\.Module, got list"):
        ddpnorm.convert([nn.BatchNorm1d(3)])
