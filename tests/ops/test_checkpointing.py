"""Under activation checkpointing, gradients and final buffers are those of a run without it."""

import contextlib
import copy
import functools
import gc
import random
import subprocess
import sys
import warnings
from multiprocessing.reduction import ForkingPickler
from unittest import mock

import pytest
import torch
from torch import nn
from torch.distributed._composable import checkpoint as composable_checkpoint
from torch.distributed.algorithms._checkpoint import checkpoint_wrapper as wrappers
from torch.utils import checkpoint as checkpointing
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

import ddpnorm
from builder.ninja import ROOT
from ddpnorm._compat import checkpoint as checkpoints
from ddpnorm.ops.checkpoint import TapeEntry

from .. import backends
from ..device_thread import THREADS, device_thread
from ..ranks import run_ranks
from ..support import assert_same, gradients, images, randomize, small_network, torchs_network

REENTRANT = pytest.mark.parametrize("reentrant", [False, True], ids=["hooks", "reentrant"])
pytestmark = THREADS


@pytest.fixture(autouse=True)
def _thread_for_backwards(threaded):
    with device_thread(threaded):
        yield


def outcome(model, call, device="cpu", between=None):
    """Two forwards, then two backwards."""
    torch.manual_seed(2)
    inputs = [images(device=device) for _ in range(2)]
    loss = sum(call(input).sin().sum() for input in inputs)
    if between:
        between()
    loss.backward(retain_graph=True)
    loss.backward()
    grads = [p.grad for p in model.parameters()]
    return loss, [input.grad for input in inputs], grads, list(model.buffers())


def plain_outcome(make=torchs_network):
    model = make()
    return outcome(model, model)


@REENTRANT
def test_checkpoint(device, reentrant):
    model = small_network().to(device)
    call = functools.partial(checkpoint, model, use_reentrant=reentrant)
    assert_same(outcome(model, call, device), plain_outcome())


@REENTRANT
def test_checkpoint_sequential(reentrant):
    model = small_network()
    call = functools.partial(checkpoint_sequential, model, 2, use_reentrant=reentrant)
    assert_same(outcome(model, call), plain_outcome())


@pytest.mark.parametrize("kind", list(wrappers.CheckpointImpl))
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_checkpoint_wrapper(kind):
    model = small_network()
    assert_same(outcome(model, wrappers.checkpoint_wrapper(model, kind)), plain_outcome())


def assert_one_step_is_torchs(model, call):
    torchs, input = torchs_network(), images()
    call(input).sin().sum().backward()
    torchs(input).sin().sum().backward()
    assert_same((gradients(model), model.state_dict()), (gradients(torchs), torchs.state_dict()))


def test_the_composable_checkpoint_is_exact_or_refused():
    model = composable_checkpoint(small_network())
    visible = hasattr(torch._C._autograd, "_top_saved_tensors_default_hooks")
    with contextlib.nullcontext() if visible else pytest.raises(RuntimeError, match="no record"):
        assert_one_step_is_torchs(model, model)


def test_selective_checkpointing():
    contexts = functools.partial(
        checkpointing.create_selective_checkpoint_contexts, [torch.ops.aten.convolution.default]
    )
    model = small_network()
    call = functools.partial(checkpoint, model, use_reentrant=False, context_fn=contexts)
    assert_one_step_is_torchs(model, call)


def every_kind_of_layer():
    class Conditioned(ddpnorm.ConditionalBatchNorm2d):
        def forward(self, input):
            return super().forward(input, input.mean((2, 3)))

    layers = [small_network(), Conditioned(3, 3), ddpnorm.BatchNormAct2d(3, activation="silu")]
    ddpnorm.spectral_norm(layers[1].gain)
    layers += [randomize(ddpnorm.FrozenBatchNorm2d(3)), ddpnorm.BatchNorm2d(3, momentum=None)]
    layers.append(ddpnorm.spectral_norm(nn.Conv2d(3, 3, 3, padding=1), input_size=(5, 5)))
    return nn.ModuleList(layers).double()


def random_program(choose, layers, enabled, depth=0):
    """A nest of regions, in either mode, that reuses a few layers."""
    steps = [
        random_program(choose, layers, enabled, depth + 1)
        if depth < 3 and choose.random() < 0.5
        else choose.choice(layers)
        for _ in range(choose.randint(1, 3))
    ]
    reentrant = choose.random() < 0.5

    def run(input):
        return functools.reduce(lambda value, step: step(value).tanh(), steps, input)

    return functools.partial(checkpoint, run, use_reentrant=reentrant) if enabled else run


@backends.ON_CPU_AND_GPU
@pytest.mark.parametrize("seed", range(30))
@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
def test_any_nesting_of_regions_that_share_layers(seed, device):
    outcomes = []
    for enabled in (True, False):
        layers = every_kind_of_layer().to(device)
        program = random_program(random.Random(seed), layers, enabled)
        outcomes.append(outcome(layers, program, device))
    assert_same(*outcomes)


@REENTRANT
@pytest.mark.parametrize("training", [True, False])
def test_a_recomputation_ignores_what_changed_since(reentrant, training):
    outcomes = []
    for call in (functools.partial(checkpoint, use_reentrant=reentrant), nn.Module.__call__):
        model = small_network().train(training)

        def disturb(model=model):
            model.train()(images())
            model.train(not training)

        outcomes.append(outcome(model, functools.partial(call, model), between=disturb))
    assert_same(*outcomes)


@REENTRANT
def test_a_recomputation_uses_its_forwards_backend(reentrant):
    model = small_network()
    with ddpnorm.use_backend("reference"):
        output = checkpoint(model, images(), use_reentrant=reentrant)
    with backends.replaced({-1: "switched off"}):
        with ddpnorm.use_backend("native"):
            output.sum().backward()
        with ddpnorm.use_backend("native"), pytest.raises(RuntimeError, match="switched off"):
            model(images())


def test_a_gradient_penalty_through_a_checkpoint():
    model, torchs, input = small_network(), torchs_network(), images()
    for call in (functools.partial(checkpoint, model, use_reentrant=False), torchs):
        (slope,) = torch.autograd.grad(call(input).sin().sum(), input, create_graph=True)
        slope.square().sum().backward()
    assert_same((gradients(model), model.state_dict()), (gradients(torchs), torchs.state_dict()))


@REENTRANT
def test_memory_does_not_grow_over_1000_steps(reentrant):
    model = nn.Sequential(ddpnorm.spectral_norm(nn.Linear(3, 3)), ddpnorm.BatchNorm1d(3))
    input = torch.randn(4, 3, requires_grad=True)

    def tensors_alive_after(steps):
        for _ in range(steps):
            checkpoint(model, input, use_reentrant=reentrant).sum().backward()
        return sum(type(thing) in (torch.Tensor, TapeEntry) for thing in gc.get_objects())

    gc.collect()
    gc.disable()  # reference counts alone must free the tapes
    try:
        assert tensors_alive_after(10) >= tensors_alive_after(1000)
    finally:
        gc.enable()


def _checkpointed_under_ddp(rank, reentrant, threaded):
    class Checkpointed(nn.Sequential):
        def forward(self, input):
            return checkpoint(super().forward, input, use_reentrant=reentrant)

    model = Checkpointed(*ddpnorm.convert(small_network(), sync=True))
    wrapped = nn.parallel.DistributedDataParallel(model)
    torch.manual_seed(4)
    with device_thread(threaded):
        for _ in range(2):
            (2 * wrapped(images().split([1, 3])[rank]).sin().sum()).backward()
    return gradients(model), model.state_dict()


@REENTRANT
def test_under_ddp_with_synchronized_layers(reentrant, threaded):
    torchs = torchs_network()
    torch.manual_seed(4)
    for _ in range(2):
        torchs(images()).sin().sum().backward()
    for result in run_ranks(2, _checkpointed_under_ddp, reentrant, threaded):
        assert_same(result, (gradients(torchs), torchs.state_dict()))


class Recompute(torch.autograd.Function):
    """A hand-written checkpoint, whose backward may call something else."""

    @staticmethod
    def forward(ctx, input, first, again):
        ctx.input, ctx.again = input.detach().requires_grad_(), again
        return first(input)

    @staticmethod
    def backward(ctx, grad):
        with torch.enable_grad():
            return torch.autograd.grad(ctx.again(ctx.input), ctx.input, grad)[0], None, None


def test_a_hand_written_checkpoint_is_exact():
    model, torchs, input = small_network(), torchs_network(), images()
    outputs = (Recompute.apply(input, model, model), torchs(input))
    assert_same(*(torch.autograd.grad(output.sin().sum(), input) for output in outputs))
    assert_same(model.state_dict(), torchs.state_dict())


def test_a_hand_written_checkpoint_that_could_reorder_calls_warns():
    model = small_network()
    twice = nn.Sequential(model, model)
    with pytest.warns(UserWarning, match="RecomputeBackward .* same order"):
        Recompute.apply(images(), twice, twice).sum().backward()


def test_a_recomputation_with_no_first_run_is_loud_and_changes_nothing():
    model, norm = small_network(), ddpnorm.BatchNorm2d(3).double()
    before = copy.deepcopy((model.state_dict(), norm.state_dict()))
    with pytest.raises(RuntimeError, match="RecomputeBackward, which has no record"):
        Recompute.apply(images(), torch.sin, model).sum().backward()
    with pytest.warns(UserWarning, match="no record"):
        Recompute.apply(images(), torch.sin, norm).sum().backward()
    assert_same((model.state_dict(), norm.state_dict()), before)


@pytest.mark.parametrize("in_forward", [False, True])
def test_a_layer_whose_state_has_not_changed_needs_no_record(in_forward):
    """Invertible and adjoint blocks call a layer more often than their forward did."""
    model, torchs, input = small_network().eval(), torchs_network().eval(), images()

    def twice(input):
        model(input)
        return model(input)

    outputs = (Recompute.apply(input, model if in_forward else torchs, twice), torchs(input))
    assert_same(*(torch.autograd.grad(output.sin().sum(), input) for output in outputs))


@REENTRANT
def test_a_recomputation_leaves_a_hooked_weight_alone(reentrant):
    model = small_network()
    loss = checkpoint(model, images(), use_reentrant=reentrant).sum()
    model(images())
    weight = model[0].weight
    loss.backward()
    assert model[0].weight is weight


@REENTRANT
def test_a_layer_is_recognized_after_its_memory_has_moved(reentrant):
    model, torchs, input = small_network()[1], torchs_network()[1], torch.randn(6, 4, 2, 2).double()
    output = checkpoint(model.eval(), input.requires_grad_(), use_reentrant=reentrant)
    ForkingPickler.dumps(model)  # as sending it to a worker does
    model.running_var.mul_(2)
    output.sin().sum().backward()
    torchs.eval()(input).sin().sum().backward()
    assert_same(gradients(model), gradients(torchs))


@pytest.mark.slow
def test_the_first_checkpoint_may_come_after_the_main_thread_has_ended():
    code = """
import threading, torch, torch._dynamo, ddpnorm
from torch.utils.checkpoint import checkpoint
def train():
    threading.main_thread().join()
    layer = ddpnorm.BatchNorm1d(4)
    checkpoint(layer, torch.randn(8, 4), use_reentrant=False).sin().sum().backward()
    print(int(layer.num_batches_tracked))
threading.Thread(target=train).start()
"""
    assert subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True) == "1\n"


def test_a_call_from_a_backward_hook_is_an_ordinary_call():
    layer, input = ddpnorm.BatchNorm2d(3).double(), images()
    input.register_hook(layer)
    input.sin().sum().backward()
    assert layer.num_batches_tracked == 1


@pytest.mark.parametrize("broken", [False, True])
def test_a_torch_that_hides_its_checkpoints_is_noticed(broken):
    checkpoints.warn_if_checkpoints_are_hidden.cache_clear()
    blind = mock.patch.multiple(checkpoints, _reader_for=lambda frame: None, _readers={})
    with (
        blind if broken else contextlib.nullcontext(),
        warnings.catch_warnings(record=True) as seen,
    ):
        warnings.simplefilter("always")
        checkpoint(small_network(), images(), use_reentrant=False)
    assert sum("can't follow activation checkpointing" in str(w.message) for w in seen) == broken


def test_hooks_on_parameters_and_inputs_survive():
    layers = nn.ModuleList([ddpnorm.BatchNorm1d(3), ddpnorm.spectral_norm(nn.Linear(3, 3))])
    input, calls = torch.randn(4, 3, requires_grad=True), []
    for leaf in (input, *layers.parameters()):
        leaf.register_hook(calls.append)
    for _ in range(2):
        outputs = [checkpoint(layer, input, use_reentrant=False) for layer in layers]
        sum(outputs).sin().sum().backward()
    assert len(calls) == 2 * 5


class WithoutContext(torch.autograd.Function):
    """A checkpoint whose first run can't be seen, since its forward has no `ctx`."""

    @staticmethod
    def forward(input, layer):
        return layer(input)

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.input, ctx.again = inputs[0].detach().requires_grad_(), inputs[1]

    @staticmethod
    def backward(ctx, grad):
        return Recompute.backward(ctx, grad)[:2]


def test_an_unseen_first_run_in_another_mode_is_an_error():
    layer, torchs, input = ddpnorm.BatchNorm2d(3).double(), nn.BatchNorm2d(3).double(), images()
    output = WithoutContext.apply(input, layer.eval())
    WithoutContext.apply(input, layer.train())
    with pytest.raises(RuntimeError, match="state or mode may have changed"):
        output.sum().backward()

    outputs = WithoutContext.apply(input, layer), torchs(input)  # the eval call came before this
    with pytest.warns(UserWarning, match="no record"):
        assert_same(*(torch.autograd.grad(output.sin().sum(), input) for output in outputs))
