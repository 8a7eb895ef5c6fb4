"""The spectral-norm hook in eval mode, before it has trained or been loaded."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel
from torch.utils.checkpoint import checkpoint

import ddpnorm

from ..ranks import run_ranks
from ..support import assert_identical, assert_same, snapshot

INPUT = torch.ones(2, 32, dtype=torch.float64)


def make(norm=ddpnorm.spectral_norm, seed=0, **options):
    torch.manual_seed(seed)
    return norm(nn.Linear(32, 32).double(), **options)


def norm_in_eval(layer, call=None):
    (call or layer.eval())(INPUT)
    return torch.linalg.matrix_norm(layer.weight, 2).item()


def in_a_block(layer):
    with ddpnorm.cached(layer):
        return layer(INPUT)


@pytest.mark.parametrize("seed", range(4))
def test_its_norm_is_1_where_torchs_is_far_larger(seed):
    assert norm_in_eval(make(nn.utils.spectral_norm, seed)) > 3
    layer = make(seed=seed).eval()
    for each in (layer, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert norm_in_eval(each) == pytest.approx(1, abs=0.03)
    assert norm_in_eval(make(seed=seed, target=2.0)) == pytest.approx(2, abs=0.06)


def test_every_way_of_calling_it_agrees():
    layer = make().eval()
    expected = layer(INPUT)
    compiled = torch.compile(layer, backend="eager", fullgraph=True)
    with torch.inference_mode():
        assert_same(layer(INPUT), expected)
    for output in (in_a_block(layer), compiled(INPUT), torch.func.vmap(layer)(INPUT)):
        assert_same(output, expected)
    assert_same(ddpnorm.remove_spectral_norm(layer)(INPUT), expected)
    assert not layer._state_dict_hooks and not layer._load_state_dict_pre_hooks


@pytest.mark.parametrize("reentrant", [False, True])
def test_its_gradient_is_torchs_for_the_vectors_that_it_saves(reentrant):
    layer, twin, input = make().eval(), make(nn.utils.spectral_norm).eval(), INPUT.clone()
    output = checkpoint(layer, input.requires_grad_(), use_reentrant=reentrant)
    twin.load_state_dict(layer.state_dict())
    layer.train()(INPUT)
    for each in (output, twin(INPUT)):
        each.sin().sum().backward()
    assert_same((output, layer.weight_orig.grad), (twin(INPUT), twin.weight_orig.grad))


def test_what_it_saves_after_an_eval_gives_the_same_result():
    layer, loaded = make().eval(), make(seed=1).eval()
    expected = layer(INPUT)
    loaded.load_state_dict(layer.state_dict())
    assert_identical(loaded(INPUT), expected)


def test_training_after_an_eval_and_a_loaded_or_converted_layer_keep_torchs_numbers():
    layer, twin = make(), make(nn.utils.spectral_norm)
    assert_identical(dict(layer.state_dict()), dict(twin.state_dict()))
    loaded = make(seed=1)
    loaded.load_state_dict(twin.state_dict())
    for each in (loaded, ddpnorm.convert(make(nn.utils.spectral_norm))):
        assert_same(each.eval()(INPUT), twin.eval()(INPUT))
    layer.eval()(INPUT)
    for training in (True, False):
        assert_same(layer.train(training)(INPUT), twin.train(training)(INPUT))
        assert_same(dict(layer.state_dict()), dict(twin.state_dict()))


def test_a_moving_average_follows_its_own_weights_until_it_is_given_vectors():
    layer, twin = make(), make(nn.utils.spectral_norm)
    average = copy.deepcopy(layer)
    for _ in range(3):
        average.weight_orig.data.lerp_(torch.randn(32, 32, dtype=torch.float64), 0.5)
        assert norm_in_eval(average) == pytest.approx(1, abs=0.03)

    average = AveragedModel(layer)
    for each in (layer, twin):
        each(INPUT)
    average.update_parameters(layer)  # which copies the buffers
    assert_same(average.eval()(INPUT), twin.eval()(INPUT))
    assert_same(snapshot(average.module), snapshot(twin))


def wrapped(rank):
    layer = make(seed=rank)
    nn.parallel.DistributedDataParallel(layer)
    return norm_in_eval(layer)


def test_ranks_that_drew_different_vectors_agree():
    first, second = run_ranks(2, wrapped)
    assert first == second == pytest.approx(1, abs=0.03)


def test_a_hook_that_attention_would_never_run_is_refused_by_name():
    attention = nn.MultiheadAttention(4, 1)
    before = snapshot(attention)
    with pytest.raises(TypeError, match=r"out_proj.*parametrizations\.spectral_norm"):
        ddpnorm.spectral_norm(attention.out_proj)
    assert_identical(attention.state_dict(), before)

    ddpnorm.parametrizations.spectral_norm(attention.out_proj)
    attention(*torch.randn(3, 5, 4))[0].sum().backward()
    assert attention.out_proj.parametrizations.weight.original.grad.any()

    attention = nn.MultiheadAttention(4, 1)
    nn.utils.spectral_norm(attention.out_proj)
    with pytest.warns(UserWarning, match="convert left out_proj alone"):
        ddpnorm.convert(attention)
