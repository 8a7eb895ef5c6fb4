"""protect(), converted subclasses and the function, against the same code with nothing of ours."""

import copy
import inspect
import pickle
import warnings
from functools import partial
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import ddpnorm

from ..ranks import run_ranks
from ..support import assert_identical, assert_same, gradients, randomize, snapshot
from . import hand_written as hand


class OnTheFunction(hand.CallsTheFunction):
    batch_norm = staticmethod(F.batch_norm)

    def forward(self, x):
        state = self.running_mean[:], self.running_var[:], self.weight, self.bias
        return self.batch_norm(x.flatten(0, 1), *state, self.training).view_as(x)


def change_the_import(layer, **options):
    layer.batch_norm = lambda *args: ddpnorm.functional.batch_norm(*args, **options)
    return layer


SUBCLASSES = [
    hand.Marker,
    hand.OverTime,
    hand.ReadsWhatItWrote,
    hand.CallsTheFunction,
    hand.SyncedWithActivation,
    hand.Renormalizing,
]
CASES = {
    **{cls.__name__: (lambda cls=cls: cls(3), ddpnorm.convert) for cls in SUBCLASSES},
    "instance norm": (lambda: nn.InstanceNorm1d(3, track_running_stats=True), ddpnorm.convert),
    "BigGAN": (hand.BigGanLike, ddpnorm.protect),
    "codebook": (hand.Codebook, ddpnorm.protect),
    "model": (
        lambda: nn.Sequential(hand.BigGanLike(), nn.BatchNorm1d(3), hand.Codebook()),
        ddpnorm.protect,
    ),
    "function": (lambda: OnTheFunction(3), change_the_import),
}
EACH = pytest.mark.parametrize("name", CASES)
CHANGED_CLASSES = pytest.mark.parametrize("name", list(CASES)[:-1])


def pair(name, **options):
    torch.manual_seed(0)
    make, change = CASES[name]
    torchs = randomize(make().double())
    return change(copy.deepcopy(torchs), **options), torchs


def batch(seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(4, 3, 3, dtype=torch.float64, generator=generator).requires_grad_()


def step(module, call, between=lambda: None):
    input = batch()
    output = call(input)
    state = snapshot(module)
    between()
    output.sin().sum().backward()
    return output, input.grad, gradients(module), state


def twice_with_fresh_buffers(torchs):
    """The second call gets its own buffers, so that it can't spoil the first's backward."""

    def call(input):
        for _ in range(2):
            input = torchs(input)
            torchs._apply(lambda tensor: tensor if tensor.requires_grad else tensor.clone())
        return input

    return call


def selectively():
    return create_selective_checkpoint_contexts([torch.ops.aten.clone.default])


CHECKPOINTS = {
    "reentrant": {"use_reentrant": True},
    "not reentrant": {"use_reentrant": False},
}


@EACH
@pytest.mark.parametrize("training", [True, False], ids=["train", "eval"])
@pytest.mark.parametrize("how", [None, *CHECKPOINTS])
def test_neither_a_checkpoint_nor_a_later_write_changes_anything(name, training, how):
    ours, torchs = (module.train(training) for module in pair(name))

    def call(input):
        twice = nn.Sequential(ours, ours)
        return checkpoint(twice, input, **CHECKPOINTS[how]) if how else twice(input)

    def overwrite():
        for buffer in ours.buffers():
            buffer.fill_(7)

    with ddpnorm.use_backend("native"):
        assert_same(step(ours, call, overwrite), step(torchs, twice_with_fresh_buffers(torchs)))
    assert all((buffer == 7).all() for buffer in ours.buffers())


def test_selective_checkpointing():
    ours, torchs = pair("model")
    options = {"use_reentrant": False, "context_fn": selectively}
    assert_same(step(ours, lambda x: checkpoint(ours, x, **options)), step(torchs, torchs))
    assert_same(ours.state_dict(), torchs.state_dict())


@CHANGED_CLASSES
def test_the_class_stays_through_copies_and_comes_back(name):
    ours, torchs = pair(name)
    for copied in (pickle.loads(pickle.dumps(ours)), copy.deepcopy(ours)):
        assert type(copied) is type(ours) and isinstance(copied, type(torchs))
        assert type(copied).__name__ == type(torchs).__name__
        twin = copy.deepcopy(torchs)
        assert_same(step(copied, copied), step(twin, twin))
    if name != "Marker":
        assert inspect.signature(ours.forward) == inspect.signature(torchs.forward)
    ddpnorm.revert(ours)
    assert list(map(type, ours.modules())) == list(map(type, torchs.modules()))
    assert vars(ours).keys() == vars(torchs).keys() and b"ddpnorm" not in pickle.dumps(ours)


@pytest.mark.compiler
@pytest.mark.parametrize("name", ["ReadsWhatItWrote", "CallsTheFunction", "model", "function"])
@pytest.mark.parametrize("checkpointed", [False, True])
def test_they_compile_whole(name, checkpointed):
    torch.compiler.reset()
    ours, torchs = pair(name)
    for module in (ours, torchs):
        module(batch(1))
    compiled = torch.compile(ours, backend="aot_eager", fullgraph=True)
    call = (lambda x: checkpoint(compiled, x, use_reentrant=False)) if checkpointed else compiled
    assert_same(step(ours, call), step(torchs, torchs))
    assert_same(ours.state_dict(), torchs.state_dict())


@pytest.mark.compiler
def test_a_graph_break_in_a_protected_forward():
    class Printing(hand.BigGanLike):
        def forward(self, x):
            torch._dynamo.graph_break()
            return super().forward(x)

    torchs = Printing().double()
    ours = ddpnorm.protect(copy.deepcopy(torchs))
    compiled = torch.compile(ours, backend="aot_eager")
    assert_same(
        step(ours, lambda x: checkpoint(compiled, x, use_reentrant=True)), step(torchs, torchs)
    )
    assert_same(ours.state_dict(), torchs.state_dict())


@pytest.mark.parametrize("name", ["CallsTheFunction", "BigGAN", "OverTime", "function"])
def test_the_kernels_run(name):
    ours, torchs = pair(name)
    expected = torchs(batch())
    with mock.patch("torch.batch_norm", side_effect=AssertionError), ddpnorm.use_backend("native"):
        assert_same(ours(batch()), expected)


def test_export_and_fx():
    ours, torchs = (nn.Sequential(module).eval() for module in pair("BigGAN"))
    input = batch().detach()
    assert_same(torch.export.export(ours, (input,)).module()(input), torchs(input))
    assert_same(torch.fx.symbolic_trace(ours)(input), torchs(input))


def test_a_constant_buffer_can_still_be_saved_by_others():
    layer, weight = ddpnorm.protect(hand.BigGanLike().eval()), torch.ones(3, requires_grad=True)
    loss = (weight * layer.u).sum()
    layer(torch.randn(4, 3))
    loss.backward()
    assert_identical(weight.grad, layer.u)


def test_a_converted_class_can_be_called():
    ours, torchs = pair("OverTime")
    fresh = type(ours)(3).double()
    fresh.load_state_dict(torchs.state_dict())
    assert_same(fresh(batch()), torchs(batch()))


def test_a_lazy_subclass():
    class Lazy(nn.LazyBatchNorm1d):
        cls_to_become = hand.Marker

    layer = ddpnorm.convert(Lazy())
    layer(torch.randn(4, 3))
    assert isinstance(layer, hand.Marker) and isinstance(layer, ddpnorm.BatchNorm1d)


def test_what_cannot_be_synchronized_is_named():
    with pytest.warns(UserWarning, match=r"by hand.*: 1 \(Renormalizing\)$"):
        model = ddpnorm.convert(nn.Sequential(hand.OverTime(3), hand.Renormalizing(3)), sync=True)
    with pytest.warns(UserWarning, match=r"don't synchronize: 0 \(OverTime\)"):
        ddpnorm.revert(model)


class Checkpointing(nn.Module):
    def __init__(self, checkpoint):
        super().__init__()
        self.checkpoint = checkpoint

    def forward(self, x):
        return self.checkpoint(lambda x: F.batch_norm(x, None, None, training=True).sin(), x)


def _on_two_ranks(rank):
    warnings.simplefilter("ignore")
    for name in (
        "Marker",
        "OverTime",
        "CallsTheFunction",
        "SyncedWithActivation",
        "BigGAN",
        "function",
    ):
        ours, torchs = pair(name, sync=True)
        net = ddpnorm.DistributedDataParallel(ours)
        with net.join():
            for number in range(1 + rank):
                net.zero_grad()
                checkpoint(
                    net, batch(number + 2 * rank), use_reentrant=False
                ).sin().sum().backward()
        with mock.patch("torch.distributed.is_initialized", lambda: False):
            torchs(torch.cat([batch(0), batch(2)]))
            (torchs(batch(3)).sin().sum() / 2).backward()
        assert_same(ours.state_dict(), torchs.state_dict())
        if rank:
            assert_same(gradients(ours), gradients(torchs))

    joined = torch.cat([batch(0), batch(1)]).detach().requires_grad_()
    F.batch_norm(joined, None, None, training=True).sin().sum().backward()
    for options in CHECKPOINTS.values():
        input = batch(rank)
        layer = ddpnorm.protect(Checkpointing(partial(checkpoint, **options)), sync=True)
        layer(input).sum().backward()
        assert_same(input.grad, joined.grad.chunk(2)[rank])
    ddpnorm.protect(Checkpointing(hand.Opaque.apply))(batch()).sum().backward()
    with pytest.raises(NotImplementedError, match="in an autograd"):
        ddpnorm.protect(Checkpointing(hand.Opaque.apply), sync=True)(batch())


def test_they_synchronize_under_the_wrapper_with_uneven_inputs():
    run_ranks(2, _on_two_ranks)


def test_the_function_needs_both_statistics_or_neither():
    with pytest.raises(ValueError, match="or neither"):
        ddpnorm.functional.batch_norm(torch.ones(4, 3), torch.ones(3), None, training=True)


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ((torch.ones(4, 3), None, None), RuntimeError),
        ((torch.ones(1, 3), None, None, None, None, True), ValueError),
        ((torch.ones(4, 3), torch.ones(2), torch.ones(2)), RuntimeError),
        ((torch.ones(4, 3), None, None, None, None, True, None), TypeError),
    ],
)
def test_the_function_raises_what_torchs_does(arguments, error):
    for function in (F.batch_norm, ddpnorm.functional.batch_norm):
        with pytest.raises(error):
            function(*arguments)
