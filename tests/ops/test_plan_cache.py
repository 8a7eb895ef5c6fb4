"""A plan is made once for a kind of call, and notices all that it depends on."""

import copy
import pickle
import random
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from torch import nn

import ddpnorm
from ddpnorm import ops
from ddpnorm._compat import tensor as compat
from ddpnorm.ops import plan_cache, validation

from .. import backends
from ..support import SPECTRAL_APIS, assert_identical, assert_same, channels_last, randomize

pytestmark = pytest.mark.usefixtures("matcher")


@pytest.fixture(params=["guards", "python"])
def matcher(request):
    """Dynamo's matcher, and the one that stands in for it."""
    guards = compat._TensorGuards if request.param == "guards" else None
    with mock.patch.object(compat, "_TensorGuards", guards), backends.use(backends.CPU_KERNELS[-1]):
        yield


def plan_for(cache, *call):
    return cache.find(*call) or cache.add("auto", *call)


def test_a_call_like_an_earlier_one_skips_the_checks_and_no_other_does():
    check = mock.Mock()
    known, first = plan_cache.PlanCache(check, lambda *_: object()), torch.ones(4, 3)
    found = {plan_for(known, (first.clone(), None, torch.ones(3)), 1, 0) for _ in range(3)}
    assert len(found) == check.call_count == 1

    ones = torch.ones(3)
    vectors = [ones[:2], ones.half(), torch.ones(6)[::2], ones.clone().requires_grad_(), ones[None]]
    others = [*(((first, None, vector), 1) for vector in vectors), ((first, None, ones), 2)]
    found |= {plan_for(known, tensors, key, 0) for tensors, key in others}
    assert len(found) == check.call_count == 1 + len(others)
    for vector in (torch._neg_view(ones), ones.to("meta"), ones.to_sparse()):
        assert plan_for(known, (first, None, vector), 1, 0) is None


def test_a_call_that_gives_one_tensor_twice_is_planned_once():
    check = mock.Mock()
    known, same = plan_cache.PlanCache(check, lambda *_: object()), torch.ones(3)
    found = {plan_for(known, (same, same), 1, 0) for _ in range(3)}
    assert len(found) == check.call_count == 1
    assert plan_for(known, (same, same.half()), 1, 0) not in found


@pytest.mark.parametrize("tied", [False, True])
def test_a_lists_plan_is_not_used_once_its_layers_share_a_vector(tied):
    model = nn.Sequential(*(ddpnorm.spectral_norm(nn.Linear(4, 4)) for _ in range(3)))
    if tied:
        model[2].weight_orig = model[0].weight_orig

    def nodes():
        with ddpnorm.cached(model):
            model(torch.randn(2, 4))
        return {layer.weight.grad_fn for layer in model}

    assert len(nodes()) == 1
    model[1].weight_u = model[0].weight_u
    assert len(nodes()) == 3


def test_a_lists_backward_looks_at_every_gradient():
    torchs = nn.Sequential(*(nn.utils.spectral_norm(nn.Linear(4, 4)) for _ in range(2))).double()
    ours, grad = ddpnorm.convert(copy.deepcopy(torchs)), torch.randn(4, 4, dtype=torch.float64)
    for grads in ([grad, grad * 2], [grad, grad.T], [grad[0].expand(4, 4), grad], [grad]):
        with ddpnorm.cached(ours):
            ours(grad)
        torchs(grad)
        results = []
        for model in (ours, torchs):
            used = model[: len(grads)]
            weights, originals = [x.weight for x in used], [x.weight_orig for x in used]
            results.append(torch.autograd.grad(weights, originals, grads))
        assert_same(*results)


def test_one_plan_serves_every_size_of_batch():
    layer = ddpnorm.BatchNorm1d(3)
    with mock.patch.object(
        validation, "check_batch_norm", wraps=validation.check_batch_norm
    ) as check:
        for size in range(2, 200):
            layer(torch.randn(size, 3, size % 7 + 1)).sum().backward()
    assert check.call_count == 1
    with pytest.raises(ValueError, match="more than 1 value per channel"):
        layer(torch.randn(1, 3, 1))


@pytest.fixture(params=[8, 0], ids=["a plan of its own", "the plan for any size"])
def sized_plans(request):
    with mock.patch.object(ops.batch_norm, "_MOST_SIZES", request.param):
        plan_cache.forget_plans()
        yield
    plan_cache.forget_plans()


@pytest.mark.parametrize("layout", [torch.clone, channels_last])
def test_only_the_first_sizes_get_plans_of_their_own_and_all_follow_torchs(layout):
    torchs = randomize(nn.BatchNorm2d(3))
    layer, sized = ddpnorm.convert(copy.deepcopy(torchs)), ops.batch_norm._SIZED_PLANS
    plan_cache.forget_plans()
    for samples in [*range(2, 20)] * 2:
        input = layout(torch.randn(samples, 3, 2, 3)).requires_grad_()
        assert_same(step(layer, input, True), step(torchs, input, True), 1e-4)
    assert len(sized._known) == ops.batch_norm._MOST_SIZES


@pytest.mark.usefixtures("sized_plans")
def test_batches_with_as_many_elements_are_told_apart():
    torchs = randomize(nn.BatchNorm2d(4))
    layer = ddpnorm.convert(copy.deepcopy(torchs))
    for shape in [(4, 4, 2, 1), (2, 4, 4, 1), (2, 4, 2, 2), (1, 4, 1, 8)] * 2:
        for layout in (torch.clone, channels_last):
            input = layout(torch.randn(shape)).requires_grad_()
            assert_same(step(layer, input, True), step(torchs, input, True), 1e-4)


@pytest.mark.usefixtures("sized_plans")
def test_what_varies_within_a_kind_is_checked_in_each_call():
    layer, input = ddpnorm.BatchNormAct2d(3), torch.randn(4, 3, 5, 5)
    layer(input, input)
    with pytest.raises(RuntimeError, match="expected residual to have shape"):
        layer(input, input[:2])
    assert layer.num_batches_tracked == 1


@pytest.mark.usefixtures("sized_plans")
def test_each_backward_looks_at_its_gradient_and_its_saved_input():
    torchs = randomize(nn.BatchNorm2d(3))
    layer, input = ddpnorm.convert(copy.deepcopy(torchs)), torch.randn(4, 3, 2, 2).requires_grad_()
    grad = torch.randn_like(input)
    for given in (grad, channels_last(grad), grad[:1].expand_as(grad), grad):
        ours, theirs = (torch.autograd.grad(each(input), input, given) for each in (layer, torchs))
        assert_same(ours, theirs, 1e-4)

    output = layer(input)
    input.data = input.data[:2]
    with pytest.raises(RuntimeError, match="saved input"):
        output.backward(grad)


@pytest.mark.usefixtures("sized_plans")
def test_a_layer_that_only_counts_counts_each_call():
    layer = ddpnorm.BatchNorm1d(3)
    layer.running_mean = layer.running_var = None
    for _ in range(3):
        layer(torch.randn(4, 3))
    assert layer.num_batches_tracked == 3


def restride(tensor):
    tensor.data = tensor.data.repeat_interleave(2, -1)[..., ::2]


BATCH_NORM_CHANGES = [
    lambda layer: layer.train(not layer.training),
    lambda layer: setattr(layer, "eps", 1.1 - layer.eps),
    lambda layer: setattr(layer, "momentum", 0.3 if layer.momentum is None else None),
    lambda layer: setattr(layer, "track_running_stats", not layer.track_running_stats),
    lambda layer: layer.weight.requires_grad_(not layer.weight.requires_grad),
    lambda layer: setattr(
        layer, "bias", None if layer.bias is not None else copy.copy(layer.weight)
    ),
    lambda layer: restride(layer.weight),
    lambda layer: restride(layer.running_var),
    lambda layer: setattr(layer, "running_mean", layer.running_mean + 1),
    lambda layer: layer.to(torch.float32 if layer.weight.itemsize == 8 else torch.float64),
]


def step(layer, input, grad_enabled):
    with torch.set_grad_enabled(grad_enabled):
        output = layer(input)
    wanted = [tensor for tensor in (input, *layer.parameters()) if tensor.requires_grad]
    grads = torch.autograd.grad(output.sin().sum(), wanted) if output.requires_grad else ()
    return output, grads, layer.state_dict()


def follow_torchs(torchs, changes, seed):
    layer, choose = ddpnorm.convert(copy.deepcopy(torchs)), random.Random(seed)
    for _ in range(100):
        change = choose.choice(changes)
        change(layer), change(torchs)
        for tensor in (*torchs.parameters(), *torchs.buffers()):
            tensor.data = tensor.data.contiguous()  # torch's backward misreads a strided weight
        shape = (choose.randint(3, 4), 3, choose.randint(1, 3), choose.randint(2, 3))
        input = torch.randn(shape, dtype=next(layer.parameters()).dtype)
        input = choose.choice([torch.clone, channels_last])(input)
        arguments = input.requires_grad_(choose.random() < 0.5), choose.random() < 0.8
        assert_same(step(layer, *arguments), step(torchs, *arguments), 1e-4)


@pytest.mark.parametrize("seed", range(3))
def test_batch_norm_follows_torchs_through_any_changes(seed):
    follow_torchs(randomize(nn.BatchNorm2d(3, eps=0.1)), BATCH_NORM_CHANGES, seed)


@pytest.mark.parametrize("api", SPECTRAL_APIS)
def test_spectral_norm_follows_torchs_through_any_changes(api):
    def norm(layer):
        return (
            next(iter(layer._forward_pre_hooks.values()))
            if api == "hook"
            else layer.parametrizations.weight[0]
        )

    def weight(layer):
        return max(layer.parameters(), key=torch.numel)

    changes = [
        lambda layer: layer.train(not layer.training),
        lambda layer: setattr(
            norm(layer), "n_power_iterations", 3 - norm(layer).n_power_iterations
        ),
        lambda layer: weight(layer).requires_grad_(not weight(layer).requires_grad),
        lambda layer: restride(weight(layer)),
        lambda layer: restride(next(layer.buffers())),
        lambda layer: setattr(weight(layer), "data", channels_last(weight(layer).data)),
        lambda layer: layer.to(torch.float32 if weight(layer).itemsize == 8 else torch.float64),
    ]
    torchs = SPECTRAL_APIS[api][1](nn.Conv2d(3, 4, (1, 2)))
    with torch.no_grad():
        torchs(torch.ones(1, 3, 2, 2))
    follow_torchs(torchs, changes, seed=0)


def test_a_used_layer_pickles_as_an_unused_one():
    layer = ddpnorm.BatchNorm1d(3).eval()
    before = pickle.dumps(layer)
    layer(torch.randn(4, 3))
    assert pickle.dumps(layer) == before


def test_threads_share_plans_while_they_are_made_and_dropped():
    def train(seed):
        generator = torch.Generator().manual_seed(seed)
        layers = [ddpnorm.BatchNorm1d(channels) for channels in range(1, 9)]
        with ddpnorm.use_backend("native"):
            return [
                copy.deepcopy(
                    step(layer, torch.randn(n, layer.num_features, generator=generator), True)[1:]
                )
                for n in range(2, 20)
                for layer in layers
            ]

    expected, interval = list(map(train, range(4))), sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with mock.patch.object(plan_cache, "_MAX_HINTS", 3), ThreadPoolExecutor(4) as pool:
            plan_cache.forget_plans()
            assert_identical(list(pool.map(train, range(4))), expected)
    finally:
        sys.setswitchinterval(interval)


def test_an_eps_that_is_a_tensor_may_change():
    eps, input = torch.tensor(1e-5), torch.randn(4, 3)
    layer = ddpnorm.BatchNorm1d(3, eps=eps)
    linear = ddpnorm.spectral_norm(nn.Linear(3, 3), eps=eps)
    for value in (1e-5, 100.0):
        eps.fill_(value)
        expected = nn.BatchNorm1d(3, eps=value)(input)
        assert_same(layer(input), expected, 1e-5)
        assert_same(
            ddpnorm.functional.batch_norm(input, None, None, training=True, eps=eps), expected, 1e-5
        )
        linear(input)
    assert_same(linear.weight, linear.weight_orig / 100, 1e-7)
