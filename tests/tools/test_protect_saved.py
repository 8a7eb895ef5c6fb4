"""State that autograd saves where no mode can see: custom operators, Functions and TorchScript."""

import gc
import weakref
from functools import partial

import pytest
import torch
from torch import nn
from torch.autograd.graph import save_on_cpu, saved_tensors_hooks
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop

import ddpnorm

from ..support import assert_same
from .test_protect_state import assert_as_unprotected, batch, kept, module, ones, plainly

reentrant = partial(checkpoint, use_reentrant=True)
shows_hooks = pytest.mark.skipif(
    not hasattr(torch._C._autograd, "_top_saved_tensors_default_hooks"),
    reason="this torch can't say which saved-tensor hooks are installed",
)


@torch.library.custom_op("ddpnorm_tests::scaled", mutates_args=())
def scaled(x: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    return x * scale


class Scaled(torch.autograd.Function):
    @staticmethod
    def forward(x, scale):
        return x * scale

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(inputs[1])

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0], None


scaled.register_autograd(Scaled.backward, setup_context=Scaled.setup_context)


def scripted(x, scale):
    with torch.jit.optimized_execution(False):
        return torch.jit.CompilationUnit("def f(x, y):\n  return x * y\n").f(x, scale)


def indexed(x, scale):
    """Its node saves a list of tensors."""
    with torch._C.DisableTorchFunction():
        return x[:, scale]


_OPTIMIZED = torch.jit.CompilationUnit("def f(x, y):\n  return (x * y).sin() * y\n").f


def optimized(x, scale):
    """Its node is written in C++, and doesn't show what it has saved."""
    for _ in range(3):
        output = _OPTIMIZED(x, scale)
    assert not output.requires_grad or type(output.grad_fn).__name__ == "CppFunction"
    return output


def in_a_view(x, scale):
    """Its node is inside another, and saves the tensor itself as an extension's does."""
    output = x.clone()
    with torch._C.DisableTorchFunction():
        output[1:].mul_(scale)
    return output


def offloaded(function, *args):
    with save_on_cpu():  # which keeps a CPU tensor itself
        return function(*args)


def assign_data(tensor):
    tensor.data = tensor * 2


ALIASES = {"itself": lambda t: t, "data": lambda t: t.data, "view": lambda t: t[:]}
UNCOUNTED = {"data": lambda t: t.data.mul_(2), "assigned data": assign_data}
EACH_SAVER = pytest.mark.parametrize(
    "multiply", [scaled, Scaled.apply, scripted, torch.ops.aten.mul]
)
EACH_ALIAS = pytest.mark.parametrize("alias", ALIASES.values(), ids=ALIASES)
EACH_UNCOUNTED = pytest.mark.parametrize("write", UNCOUNTED.values(), ids=UNCOUNTED)


def assert_as_with_a_clone(forward, multiply, through, is_inner=False):
    """Call it twice before a backward. It passes its third argument what autograd will save."""

    def run(is_ours):
        to_save = (lambda t: t) if is_ours else torch.clone
        layer, x = module(lambda self, x: forward(self, x, to_save), scale=ones()), batch()
        twice = nn.Sequential(layer, layer)
        if is_ours:
            ddpnorm.protect(twice if is_inner else layer)
        with set_checkpoint_early_stop(multiply is not scripted):  # TorchScript can't pass that on
            output = (through if is_ours else plainly)(twice, x)
        scale = layer.scale.clone()
        layer.scale.zero_()  # as a broadcast might
        output.sum().backward()
        return x.grad, scale

    assert_same(run(True), run(False))


@EACH_SAVER
@EACH_ALIAS
@pytest.mark.parametrize("through", [plainly, kept, reentrant])
@pytest.mark.parametrize("is_inner", [False, True])
def test_a_later_call_writes(multiply, alias, through, is_inner):
    def forward(self, x, to_save):
        alias(self.scale).mul_(2)
        return multiply(x, to_save(alias(self.scale)))

    assert_as_with_a_clone(forward, multiply, through, is_inner)


@EACH_SAVER
@EACH_ALIAS
@EACH_UNCOUNTED
@pytest.mark.parametrize("through", [plainly, kept, reentrant])
def test_the_same_call_writes_through_data(multiply, alias, write, through):
    def forward(self, x, to_save):
        for _ in range(2):
            x = multiply(x, to_save(alias(self.scale))).sin()
            write(self.scale)
        return x

    assert_as_with_a_clone(forward, multiply, through)


def test_the_same_call_writes_in_inference_mode():
    def forward(self, x, to_save):
        output = scaled(x, to_save(self.scale))
        alias = self.scale.data
        with torch.inference_mode():
            alias.mul_(2)
        return output

    assert_as_with_a_clone(forward, scaled, plainly)


def test_saved_indices():
    def forward(self, x):
        output = indexed(x, self.order)
        self.order.data.copy_(self.order.roll(1))
        return output

    layer, x = ddpnorm.protect(module(forward, order=torch.arange(4))), batch()
    layer(x)[:, 0].sum().backward()
    assert_same(x.grad[0], ones() * torch.eye(4)[0])


def test_a_function_saves_what_it_has_written():
    class Doubling(Scaled):
        @staticmethod
        def forward(x, scale):
            return x * scale.data.mul_(2)

    layer = ddpnorm.protect(module(lambda m, x: Doubling.apply(x.neg(), m.scale), scale=ones()))
    x, held = batch(), layer.state_dict()
    layer(layer(x)).sum().backward()
    assert_same((x.grad, held["scale"]), (torch.full_like(x, 2 * 4), 4 * ones()))


def test_a_loop_keeps_one_copy_of_large_state_and_raises_if_it_needs_more():
    def forward(self, x):
        for _ in range(self.steps):
            x = scaled(x, self.scale[0])
            self.scale.data.mul_(2)
        return x

    layer, x = ddpnorm.protect(module(forward, scale=ones(2**20, 4), steps=1)), batch()
    layer(x).sum().backward()
    assert_same(x.grad, torch.ones_like(x))
    layer.steps = 2
    with pytest.raises(RuntimeError, match="Pass that a clone"):
        layer(x).sum().backward()


@shows_hooks
@EACH_SAVER
@EACH_ALIAS
@pytest.mark.parametrize("around, within", [(offloaded, plainly), (plainly, offloaded)])
def test_the_users_hooks_keep_the_state_itself(multiply, alias, around, within):
    def forward(self, x, to_save):
        output = within(lambda: multiply(x, to_save(self.scale)))
        alias(self.scale).mul_(2)
        return output

    assert_as_with_a_clone(forward, multiply, around)


def test_the_users_hooks_end_with_their_block_and_hold_no_state():
    packed = []

    def forward(self, x):
        with saved_tensors_hooks(lambda t: packed.append(t.shape) or t.detach(), lambda t: t):
            self.last = (x + self.scale).sin()
        return self.last[0].sin()

    layer = ddpnorm.protect(module(forward, scale=ones()))
    offloaded(layer, batch())
    batch()[0].sin()
    assert packed == [(6, 4)]
    last = weakref.ref(layer.last)
    layer(batch())
    del layer
    gc.collect()
    assert last() is None


@pytest.mark.parametrize("alias", [ALIASES["itself"], ALIASES["data"]], ids=["itself", "data"])
@EACH_UNCOUNTED
@pytest.mark.parametrize("calls, writes_first", [(1, False), (2, True)])
@pytest.mark.parametrize("multiply", [optimized, in_a_view])
def test_a_node_that_hides_what_it_saved(multiply, alias, write, calls, writes_first):
    def forward(self, x):
        if writes_first:
            write(self.scale)
        output = multiply(x, alias(self.scale))
        if not writes_first:
            write(self.scale)
        return output

    layer, x, expected = ddpnorm.protect(module(forward, scale=ones())), batch(), batch()
    first, *_ = [layer(x) for _ in range(calls)]
    multiply(expected, ones() * (1 + writes_first)).sum().backward()
    saves_an_alias = multiply is optimized or alias is ALIASES["data"]
    if write is assign_data and saves_an_alias:  # which keeps the old memory
        assert_same(torch.autograd.grad(first.sum(), x)[0], expected.grad)
    else:
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            first.sum().backward()


@pytest.mark.parametrize("saves_state", [False, True])
def test_such_a_node_runs_if_what_it_saved_is_unchanged(saves_state):
    def forward(self, x):
        output = optimized(x, self.scale if saves_state else self.scale.clone())
        self.scale.data.mul_(1 if saves_state else 2)
        return output

    def run(change):
        layer, x = module(forward, scale=ones()), batch()
        held = layer.state_dict()  # which makes it look as if a node held the state
        (change(nn.Sequential(layer))(x) * held["scale"]).sum().backward()
        return x.grad, layer.scale, torch.tensor(layer.scale._version)

    assert_same(run(ddpnorm.protect), run(lambda model: model))


class CountsBackwards(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, counts):
        ctx.save_for_backward(counts)
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        ctx.saved_tensors[0].data[1] += 1
        return grad, None


@pytest.mark.parametrize("through", [plainly, pytest.param(offloaded, marks=shows_hooks)])
def test_a_backwards_write_to_saved_state_is_never_lost(through):
    def counts_first(self, x):
        self.counts.data[0] += 1
        return through(CountsBackwards.apply, x, self.counts)

    assert_as_unprotected(lambda: module(counts_first, counts=ones()))
    layer = ddpnorm.protect(module(counts_first, counts=ones()))
    with pytest.raises(RuntimeError, match="Keep the module instead"):
        layer(layer(batch())).sum().backward()
