"""A fused layer's output in the hands of TorchScript and C++ extensions, which pass Python by."""

import contextlib
import ctypes
import functools
import itertools
import random
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

from ddpnorm._compat.tensor import COUNTS_ALIASES

from ..support import assert_same, images
from .test_fuse import FORWARDS, RECOMPUTE, Tagged, Written, pair, step
from .test_fuse_programs import Halve, Reverse, Square, as_a_later_call

WAY_OUT = r"ddpnorm\.fuse.*output\.contiguous\(\)"


def memory_of(tensor):
    """Get at a tensor with no operator and no `__torch_function__`, as an extension does."""
    with torch._C.DisableTorchFunction():
        memory = (ctypes.c_double * tensor.numel()).from_address(tensor.data_ptr())
    memory.owner = tensor
    return torch.frombuffer(memory, dtype=torch.float64).view(tensor.shape)


def read_natively(m, y, x):
    return m.last(x * memory_of(m.bn(y)))


def read_a_sum_natively(m, y, x):
    return m.last(x * memory_of(m.bn(y).add_(x)))


def write_natively(m, y, x):
    hidden = m.bn(y)
    memory_of(hidden).clamp_(max=0.5)
    return m.last(hidden.relu()) * m.other(m.last(hidden)).relu()


def assign_as_data(m, y, x):
    return m.last(x * as_data(m.bn(y)))


def as_data(tensor):
    holder = torch.empty(0, dtype=tensor.dtype)
    holder.data = tensor
    return holder


@pytest.mark.skipif(not COUNTS_ALIASES, reason="this torch can't count a storage's users")
@RECOMPUTE
@pytest.mark.parametrize("has_sum", [False, True])
@pytest.mark.parametrize(
    "alias", [Tagged, as_data, lambda t: torch.Tensor._make_subclass(Tagged, t)]
)
def test_an_alias_that_no_operator_makes(recompute, has_sum, alias):
    def rest(m, y, x):
        hidden = m.bn(y).add_(x) if has_sum else m.bn(y)
        earlier = alias(hidden)
        return m.last(hidden.add_(x).relu_() * earlier.as_subclass(torch.Tensor))

    input, (model, torchs) = images(), pair(Written(rest).double(), recompute)
    for _ in range(3):
        assert_same(step(model, input), step(torchs, input))


@RECOMPUTE
@pytest.mark.parametrize(
    "rest", [read_natively, read_a_sum_natively, write_natively, assign_as_data]
)
def test_native_code_gets_the_values(recompute, rest):
    input, (model, torchs) = images(), pair(Written(rest).double(), recompute)
    for _ in range(3):
        assert_same(step(model, input), step(torchs, input))


@RECOMPUTE
@pytest.mark.parametrize("ask", [torch.Tensor.is_contiguous, torch.Tensor.stride])
def test_native_code_that_checks_the_layout_gets_the_values_after_a_fused_call(recompute, ask):
    def rest(m, y, x):
        hidden = m.bn(y).add_(x) if has_sum else m.bn(y)
        output = m.last(hidden.relu())
        if is_read:
            with torch._C.DisableTorchFunction():
                assert ask(hidden) == ask(y)
            output = output * memory_of(hidden).clone()
        return output

    input, (model, torchs) = images(), pair(Written(rest).double(), recompute)
    for has_sum, is_read in itertools.product([False, True], [False, True, True]):  # noqa: B007
        assert_same(step(model, input), step(torchs, input))


def test_other_native_code_that_follows_a_fused_call_is_told_the_way_out():
    def after_a_fused_call(rest):
        model.rest = FORWARDS["relu"]
        model(input)
        model.rest = rest
        return model(input)

    input, (model, torchs) = images(), pair(Written(read_natively).double().eval())
    for rest in (
        read_natively,
        lambda m, y, x: Tagged(m.bn(y)),
        lambda m, y, x: torch.utils.swap_tensors(m.bn(y), y.clone()),
    ):
        with pytest.raises(RuntimeError, match=WAY_OUT):
            after_a_fused_call(rest)
    output = after_a_fused_call(lambda m, y, x: m.last(x * memory_of(m.bn(y).contiguous())))
    assert_same(output, torchs(input))


# Through these operators, a script calls back to Python.
_library = torch.library.Library("ddpnorm_callbacks", "DEF")
_library.define("read(Tensor x) -> Tensor")
_library.define("write(Tensor(a!) x) -> Tensor(a!)")
_library.impl("read", lambda x: x.sin(), "CompositeImplicitAutograd")
_library.impl("write", lambda x: x.neg_(), "CompositeImplicitAutograd")


@functools.cache
def scripts():
    """Return scripts that alias or write their argument, some after a call back to Python."""
    bodies = (
        "return x.transpose(2, 3)",
        "return x * x",
        "return x.neg_()",
        "return (torch.ops.ddpnorm_callbacks.read(x) * 0).add_(x)",
        "y = torch.ops.ddpnorm_callbacks.read(x).detach()\n  return x.add_(y)",
        "torch.ops.ddpnorm_callbacks.write(x)\n  return x + 1",
        "torch.ops.ddpnorm_callbacks.write(x)\n  return x",
    )
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of its deprecation
        return [torch.jit.CompilationUnit(f"def f(x):\n  {body}\n").f for body in bodies]


PYTHON = [
    *(torch.neg_, torch.relu_, F.silu, Square.apply, Halve.apply, Reverse.apply),
    *(lambda x: x.add_(torch.ones_like(x)), lambda x: x[:], lambda x: x.as_subclass(torch.Tensor)),
    lambda x: x + x.numpy(force=True).mean(),
    lambda x: x + x.tolist()[0][0][0][0],
]
# These need a stand-in that has its values.
UNDISPATCHED = [
    lambda x: torch.Tensor._make_subclass(torch.Tensor, x),
    as_data,
    lambda x: memory_of(x) * 1,
]


def aliasing(m, y, x, seed, has_values):
    """Use the output and what is made from it in any order, and keep every name until the end."""
    rng, names = random.Random(seed), [m.bn(y).add_(x) if seed % 4 == 0 else m.bn(y)]
    kinds = [scripts(), PYTHON] + [UNDISPATCHED] * has_values
    for _ in range(rng.randint(1, 4)):
        use, tensor = rng.choice(rng.choice(kinds)), rng.choice([names[0], *names])
        with FlopCounterMode(display=False) if rng.random() < 0.2 else contextlib.nullcontext():
            names.append(use(tensor))
    m.kept = names[0]
    if rng.random() < 0.5:
        m.kept.retain_grad()
    return sum(m.last(each * 1) * rng.random() for each in names)


@RECOMPUTE
def test_random_aliases_and_writes(recompute):
    def outcome(model):
        try:
            results = step(model, input)[:3]
        except RuntimeError as error:
            assert "inplace" in str(error)
            return None
        return results, model.kept.grad if model.kept.retains_grad else None

    input, compared = images(), 0
    for seed in range(300):
        is_later = seed % 3 > 0
        rest = functools.partial(aliasing, seed=seed, has_values=COUNTS_ALIASES and not is_later)
        model, torchs = pair(Written(rest).double(), recompute)
        if (expected := outcome(torchs)) is not None:
            with as_a_later_call(is_later):
                assert_same(outcome(model), expected)
            compared += 1
    assert compared > 200


@pytest.mark.parametrize("use", [Square.apply, Reverse.apply, lambda x: scripts()[1](x)])
def test_the_caller_gets_a_plain_tensor_that_native_code_has_saved(use):
    def rest(m, y, x):
        hidden = m.bn(y)
        return hidden, m.last(use(hidden))

    model, _ = pair(Written(rest).double())
    assert type(model(images())[0]) is torch.Tensor


@pytest.mark.parametrize("use", [Square.apply, lambda x: scripts()[0](x)])
def test_a_profiler_records_the_shapes_that_native_code_is_given(use):
    def shapes(model):
        with as_a_later_call(True), torch.profiler.profile(record_shapes=True) as profile:
            model(input)
        names = "aten::conv2d", "Square", "aten::transpose"
        return [event.input_shapes for event in profile.events() if event.name in names]

    input, (model, torchs) = images(), pair(Written(lambda m, y, x: m.last(use(m.bn(y)))).double())
    assert shapes(model) == shapes(torchs)


def test_another_subclass_gets_its_turn_beside_an_output_that_native_code_holds():
    def rest(m, y, x):
        hidden = m.bn(y)
        square = Square.apply(hidden)
        product = hidden * x.as_subclass(Tagged)
        assert type(product) is Tagged
        return product.as_subclass(torch.Tensor) + square

    input, (model, torchs) = images(), pair(Written(rest).double())
    assert_same(step(model, input), step(torchs, input))


def test_a_write_to_a_returned_output_that_native_code_has_kept_raises():
    def rest(m, y, x):
        kept.append(hidden := m.bn(y))
        return hidden

    kept = torch._C.ScriptList([torch.ones(1)])  # a container in C++, as a script's attributes are
    model, _ = pair(Written(rest).double())
    with as_a_later_call(True):
        output = model(images())
    assert_same(kept[1] * 1, output)
    with pytest.raises(RuntimeError, match=WAY_OUT):
        kept[1].neg_()
    output.neg_()
    with pytest.raises(RuntimeError, match=WAY_OUT):
        kept[1].sum()
