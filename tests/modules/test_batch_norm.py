"""The drop-in batch norms as modules: torch's options, and the faults that they put right."""

import copy
import inspect
import itertools
import pickle
import threading

import pytest
import torch
from torch import nn

import ddpnorm

from ..support import assert_identical, assert_same, channels_last, gradients, randomize, snapshot

LAYERS = [("BatchNorm1d", (6, 3)), ("BatchNorm2d", (4, 3, 2, 5)), ("BatchNorm3d", (2, 3, 2, 3, 2))]


@pytest.mark.parametrize(("name", "shape"), LAYERS)
def test_follows_torchs_with_every_option(device, name, shape):
    for momentum, affine, track in itertools.product([0.1, None], [True, False], [True, False]):
        arguments = (3, 1e-3, momentum, affine, track, device, torch.float64)
        layer, torchs = getattr(ddpnorm, name)(*arguments), getattr(nn, name)(*arguments)
        assert isinstance(layer, type(torchs)) and repr(layer) == repr(torchs)
        for training in (True, True, False, True):
            input, grad = torch.randn(2, *shape, dtype=torch.float64).to(device)
            results = []
            for module in (layer, torchs):
                leaf = input.clone().requires_grad_()
                output = module.train(training)(leaf)
                output.backward(grad)
                results.append((output, leaf.grad, gradients(module), module.state_dict()))
            assert_same(*results)


@pytest.mark.parametrize("name", ["BatchNorm1d", "BatchNorm2d", "BatchNorm3d", "SyncBatchNorm"])
def test_signature_extends_torchs(name):
    ours, torchs = (
        [
            (p.name, p.default, p.kind)
            for p in inspect.signature(getattr(m, name)).parameters.values()
        ]
        for m in (ddpnorm, nn)
    )
    assert ours[: len(torchs)] == torchs
    assert all(kind is inspect.Parameter.KEYWORD_ONLY for _, _, kind in ours[len(torchs) :])


def test_without_bias(device):
    layer = ddpnorm.BatchNorm1d(3, bias=False, device=device)
    layer.reset_parameters()
    assert layer.bias is None and "bias" not in layer.state_dict()
    input = torch.randn(5, 3).to(device)
    torch.testing.assert_close(layer(input), nn.BatchNorm1d(3, device=device)(input))


@pytest.mark.parametrize(
    "changes",
    [
        {"track_running_stats": False},
        {"num_batches_tracked": None},
        {"num_batches_tracked": None, "momentum": None},
        {"running_mean": None, "running_var": None},
        {"weight": None},
        {"num_batches_tracked": torch.tensor(3.0), "momentum": None},  # as after Module.type()
    ],
    ids=" ".join,
)
def test_follows_torchs_when_attributes_change(device, changes):
    torchs = randomize(nn.BatchNorm1d(3).double()).to(device)
    layer = ddpnorm.convert(copy.deepcopy(torchs))
    for module, (name, value) in itertools.product((layer, torchs), changes.items()):
        setattr(module, name, value.to(device, copy=True) if torch.is_tensor(value) else value)
    for training in (True, False):
        input = torch.randn(5, 3, dtype=torch.float64).to(device)
        assert_same(layer.train(training)(input), torchs.train(training)(input))
        assert_same(layer.state_dict(), torchs.state_dict())


@pytest.mark.parametrize("shape", [(0, 3, 4), (2, 3, 0)], ids=str)
@pytest.mark.parametrize("training", [True, False])
def test_an_empty_batch_is_as_in_torchs(device, shape, training):
    torchs = randomize(nn.BatchNorm1d(3)).train(training).to(device)
    layer = ddpnorm.convert(copy.deepcopy(torchs))
    input = torch.empty(shape, device=device, requires_grad=True)
    layer(input).sum().backward()
    torchs(input)
    assert_identical(layer.state_dict(), torchs.state_dict())
    assert input.grad.shape == shape and layer.weight.grad.tolist() == [0, 0, 0]


def test_a_version_1_checkpoint_migrates():
    old = {k: v for k, v in snapshot(randomize(nn.BatchNorm2d(3))).items() if "batches" not in k}
    layer = ddpnorm.BatchNorm2d(3)
    layer.load_state_dict(old)
    assert_identical(dict(layer.state_dict()), {**old, "num_batches_tracked": torch.tensor(0)})
    assert layer.state_dict()._metadata[""]["version"] == 2


@pytest.mark.parametrize("poison", [float("inf"), float("nan")])
@pytest.mark.parametrize("layout", [torch.clone, channels_last])
def test_an_overflow_leaves_that_channels_statistics(device, poison, layout):
    torchs = randomize(nn.BatchNorm2d(3)).to(device)
    layer, before = ddpnorm.convert(copy.deepcopy(torchs)), snapshot(torchs)
    input = layout(torch.randn(4, 3, 5, 5).half()).to(device)
    input[2, 1, 3, 3] = poison
    output = layer(input)
    torchs(input)
    assert not output[:, 1].isfinite().any() and output[:, ::2].isfinite().all()
    for name in ("running_mean", "running_var"):
        assert getattr(layer, name)[1] == before[name][1]
        torch.testing.assert_close(getattr(layer, name)[::2], getattr(torchs, name)[::2])


def test_a_variance_too_large_for_half_buffers_is_not_stored(device):
    layer = ddpnorm.BatchNorm1d(2, momentum=1.0, device=device, dtype=torch.half)
    layer(torch.tensor([[-3000.0, 1.0], [1000.0, 3.0]], device=device).half())
    assert layer.running_mean.tolist() == [0, 2] and layer.running_var.tolist() == [1, 2]


def test_buffers_keep_their_identity_and_show_the_write(device):
    layer = ddpnorm.BatchNorm1d(3, device=device)
    layer.running_var = torch.ones(6, device=device)[::2]
    before = [(buffer, buffer.data_ptr(), buffer._version) for buffer in layer.buffers()]
    input = torch.randn(5, 3).to(device)
    layer(input)
    for buffer, (same, address, version) in zip(layer.buffers(), before, strict=True):
        assert buffer is same and buffer.data_ptr() == address and buffer._version > version
    torch.testing.assert_close(layer.running_var, 0.9 + 0.1 * input.var(0))


def test_the_output_may_be_edited_in_place(device):
    input = torch.randn(5, 3, dtype=torch.float64).to(device).requires_grad_()
    layers = (module.BatchNorm1d(3).double().to(device) for module in (ddpnorm, nn))
    assert_same(*(torch.autograd.grad(layer(input).relu_().sum(), input) for layer in layers))


def test_saved_tensors_may_come_back_in_another_layout(device):
    layer = randomize(ddpnorm.BatchNorm2d(3).double()).to(device)
    input = channels_last(torch.randn(4, 3, 5, 5, dtype=torch.float64)).to(device).requires_grad_()
    grad = torch.randn_like(input)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t.contiguous(), lambda t: t):
        output = layer(input)
    assert_same(*(torch.autograd.grad(y, input, grad) for y in (output, layer(input))))


class Locked(nn.BatchNorm1d):
    def __getstate__(self):
        return {name: value for name, value in vars(self).items() if name != "lock"}

    def __setstate__(self, state):
        super().__setstate__({**state, "lock": "new"})


def test_a_copy_obeys_a_subclass_s_getstate_and_setstate():
    layer = Locked(4)
    layer.lock = threading.Lock()
    assert copy.deepcopy(ddpnorm.convert(layer)).lock == "new"


def test_a_pickle_holds_no_uninitialized_memory():
    torch.use_deterministic_algorithms(True)  # which fills uninitialized tensors with NaN
    try:
        layer = pickle.loads(pickle.dumps(ddpnorm.BatchNorm1d(4)))
    finally:
        torch.use_deterministic_algorithms(False)
    assert layer._key.isfinite().all()


def test_a_loop_that_freezes_by_type_finds_the_synchronized_layer():
    model = nn.Sequential(ddpnorm.SyncBatchNorm(3), ddpnorm.convert(nn.SyncBatchNorm(3)))
    for module in model.modules():
        if isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d | nn.SyncBatchNorm):
            module.eval()
    model(torch.randn(4, 3))
    assert [layer.num_batches_tracked for layer in model] == [0, 0]


@pytest.mark.parametrize("training", [True, False], ids=["train", "eval"])
def test_the_profiler_shows_our_calls(training):
    layers = ddpnorm.BatchNorm2d(3), ddpnorm.FrozenBatchNorm2d(3)
    model = nn.Sequential(*layers, ddpnorm.parametrizations.spectral_norm(nn.Conv2d(3, 3, 1)))
    with torch.profiler.profile() as profile, torch.set_grad_enabled(training):
        model.train(training)(input := torch.randn(4, 3, 2, 2))
        with ddpnorm.cached(model):
            model[2](input)
    names = [event.name for event in profile.events() if event.name.startswith("ddpnorm::")]
    assert [name[9:] for name in names] == [*["batch_norm"] * 2, "spectral_norm", "spectral_norms"]
