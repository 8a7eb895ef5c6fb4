"""The two laws of protect(), and fork_state(), on random stateful modules."""

import pytest
import torch

import ddpnorm

from ..backends import ON_CPU_AND_GPU
from ..support import assert_identical, assert_same
from .stateful_programs import CHECKPOINTS, STYLES, Program, make, recurrent, state_of, train

# An opaque checkpoint warns when it recomputes a module that it called twice.
pytestmark = pytest.mark.filterwarnings("ignore:.*repeats those calls in the same order")

SEEDS = pytest.mark.parametrize(
    "seed", [*range(12), *(pytest.param(n, marks=pytest.mark.slow) for n in range(12, 60))]
)
WITH_RECURRENCE = [*STYLES, *[recurrent] * 4]


def overwriter(model):
    """Like a broadcast, it writes every buffer. Then it puts the values back, unnoticed."""

    def overwrite():
        for buffer in model.buffers():
            if not buffer.requires_grad:
                buffer.copy_(buffer.clone())

    return overwrite


@SEEDS
@ON_CPU_AND_GPU
def test_outside_a_checkpoint_nothing_changes(seed, device):
    plain, protected = (make(seed, Program(), WITH_RECURRENCE, device) for _ in range(2))
    assert_same(train(ddpnorm.protect(protected), seed), train(plain, seed))


@SEEDS
@ON_CPU_AND_GPU
@pytest.mark.parametrize("kinds", [(), ("not reentrant",), tuple(CHECKPOINTS)], ids=str)
def test_neither_checkpoints_nor_later_writes_change_anything(seed, kinds, device):
    styles = STYLES if "reentrant" in kinds else WITH_RECURRENCE
    protected = ddpnorm.protect(make(seed, Program(kinds, needs_clones=False), styles, device))
    expected = train(make(seed, Program(), styles, device), seed)
    assert_same(train(protected, seed, overwriter(protected)), expected)


@SEEDS
def test_a_gradient_through_state_is_exact_or_a_reentrant_checkpoint_raises(seed):
    protected = ddpnorm.protect(make(seed, Program(["reentrant"]), WITH_RECURRENCE))
    try:
        results = train(protected, seed)
    except RuntimeError as error:
        assert "through Node.hidden" in str(error) or "graph a second time" in str(error)
    else:
        assert_same(results, train(make(seed, Program(), WITH_RECURRENCE), seed))


@SEEDS
def test_a_fork_leaves_no_trace_and_its_backward_may_follow(seed):
    plain = make(seed, Program())
    protected = ddpnorm.protect(make(seed, Program(tuple(CHECKPOINTS), needs_clones=False)))
    before, tensors = state_of(protected), [*protected.buffers(), *protected.parameters()]
    inputs = [torch.ones(5, 4, dtype=torch.float64).cumsum(0).requires_grad_() for _ in range(2)]
    gains = {name: p.clone() for name, p in protected.named_parameters() if p.requires_grad}
    with ddpnorm.fork_state(protected):
        output = protected.program.run(seed, protected, protected(inputs[0]))
    output.sum().backward()
    plain(plain(inputs[1])).sum().backward()
    assert_same(inputs[0].grad, inputs[1].grad)

    protected.load_state_dict(gains, strict=False)  # trained parameters keep their changes
    assert_identical(state_of(protected), before)
    assert list(map(id, tensors)) == list(map(id, [*protected.buffers(), *protected.parameters()]))
