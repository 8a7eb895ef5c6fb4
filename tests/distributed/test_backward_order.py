"""Gradient penalties through synchronized layers, with backwards on a thread of their own."""

import functools
import random
import weakref
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import ddpnorm
from ddpnorm._compat import autograd
from ddpnorm.distributed import backward_order

from ..device_thread import device_thread
from ..ranks import run_ranks
from ..support import textbook_batch_norm
from .oracle import WIDTH, assert_same_gradients, build, mlp, ranks, seeded


class Textbook(nn.BatchNorm1d):
    def forward(self, input):
        return textbook_batch_norm(input, self.weight, self.bias)


class Critic(nn.Module):
    """Two branches, whose layers have one width and no order between them."""

    def __init__(self, norm):
        super().__init__()
        self.left, self.right = (nn.Sequential(mlp(), norm(WIDTH), nn.Tanh()) for _ in range(2))
        self.head = nn.Sequential(norm(WIDTH), mlp())

    def forward(self, x, pad):
        return self.head(pad(self.left(x)) + pad(self.right(pad(x)))) + x


def times_one(x, count):
    """The same function, with `count` more nodes in its graph and in its derivative's."""
    return functools.reduce(lambda value, _: value * 1, range(count), x)


def run_ahead(main, device, on="cpu"):
    """Make this many nodes on this thread, and on the one that runs backwards."""
    leaf = torch.ones((), device=on, requires_grad=True)

    @torch.enable_grad()
    def make_nodes(count):
        for _ in range(count):
            leaf.view(())

    make_nodes(main)
    leaf.register_hook(lambda _: make_nodes(device))
    leaf.backward()


def program(choose, model, batch, pad, shuffle=lambda values: None):
    """Return a loss of a few forwards, some under penalties of the first or second order."""
    terms = []
    for index in range(choose.randint(2, 4)):
        x, order = batch(index).requires_grad_(), choose.choice([0, 1, 1, 2])
        reentrant = choose.choice([None, False] if order else [None, False, True])
        call = model if reentrant is None else functools.partial(checkpoint, model)
        value = call(x, pad, **({} if reentrant is None else {"use_reentrant": reentrant}))
        terms.append(([value], x, order))
        if choose.random() < 0.5:  # or else the penalty comes after the other forwards
            terms[-1] = penalized(*terms[-1], pad), x, 0
    values = [value for term in terms for value in penalized(*term, pad)]
    shuffle(values)  # ranks needn't add them up in one order
    return total(values, pad)


def total(values, pad):
    return sum((pad(value) / 2).sin().sum() for value in values)


def penalized(values, x, order, pad):
    for _ in range(order):
        values = [*values, *torch.autograd.grad(total(values, pad), x, create_graph=True)]
    return values


def follow_one_process(
    rank, seed, device="cpu", around=device_thread, detour=lambda x: x, kind=lambda x: x
):
    """The model is on `device`, `kind` makes its inputs, and values often take a `detour`."""
    model = build(lambda: Critic(ddpnorm.SyncBatchNorm), seed)[0].to(device)
    twin, _ = build(lambda: Critic(Textbook), seed)
    own = random.Random(100 * seed + rank)

    def batch(step, index):
        return seeded(10 * step + index, 6 * len(ranks()), WIDTH)

    for step in range(4):
        twin.zero_grad()
        joined = functools.partial(batch, step)
        program(random.Random(10 * seed + step), twin, joined, lambda x: x).backward()

        with around():  # by default a new thread, whose count starts at 0
            now = torch.autograd._get_sequence_nr()
            run_ahead(main=0, device=own.choice([0, 0, now, now + 100, now + 1000]), on=device)
            model.zero_grad()
            count = own.randrange(4)

            def pad(x, count=count):
                return times_one(detour(x), count)

            def shard(index, step=step):
                return kind(batch(step, index).chunk(len(ranks()))[rank]).to(device)

            program(random.Random(10 * seed + step), model, shard, pad, own.shuffle).backward()
        grads = [parameter.grad.cpu() for parameter in model.parameters()]
        for grad in grads:
            torch.distributed.all_reduce(grad)
        torch.testing.assert_close(grads, [p.grad for p in twin.parameters()], rtol=1e-8, atol=1e-8)


def several(rank, seeds, **options):
    for seed in seeds:
        follow_one_process(rank, seed, **options)


@pytest.mark.slow
@pytest.mark.parametrize(("world_size", "seeds"), [(2, range(8)), (3, range(8, 12))])
def test_random_penalties_match_one_process(world_size, seeds):
    run_ranks(world_size, several, seeds)


def without_renumbering(rank):
    unordered = mock.patch.object(backward_order, "restore_after_this_backward", lambda: None)
    with unordered, pytest.raises(RuntimeError, match="in the same order"):
        several(rank, range(8))


def test_those_programs_fall_out_of_step_without_the_renumbering():
    run_ranks(2, without_renumbering)


def penalty_on_a_later_module(rank, is_wrapped=False, is_compiled=False):
    def step(generator, critic, first, second):
        kept, fake = generator(first), generator(second)
        (slope,) = torch.autograd.grad(critic(fake).sum(), fake, create_graph=True)
        return kept.sin().sum() + slope.square().sum()

    models, twins = build(lambda: nn.ModuleList([nn.Sequential(mlp(), nn.BatchNorm1d(4)), mlp()]))
    generator, critic = ddpnorm.convert(models, sync=True)
    calls = [generator, critic]
    if is_compiled:  # not the critic: AOTAutograd refuses a penalty on what it has compiled
        calls[0] = torch.compile(generator, backend="aot_eager", fullgraph=True)
    if is_wrapped:
        calls = list(map(ddpnorm.DistributedDataParallel, calls))
    step(*calls, *seeded(0, 2, 6, WIDTH)).backward()  # a compiler traces on its own thread
    with device_thread():
        for batches in seeded(0, 3, 2, 12, WIDTH):  # one rank's main thread keeps running ahead
            twins.zero_grad()
            models.zero_grad()
            (step(*twins, *batches) / 2).backward()
            run_ahead(main=20_000 * rank, device=20_000 * (1 - rank))
            step(*calls, *batches.chunk(2, 1)[rank]).backward()
            for parameter in () if is_wrapped else models.parameters():
                if parameter.grad is not None:
                    torch.distributed.all_reduce(parameter.grad.div_(2))
            assert_same_gradients(models, twins)


@pytest.mark.parametrize("is_wrapped", [False, True], ids=["bare", "wrapped"])
@pytest.mark.parametrize(
    "is_compiled",
    [False, pytest.param(True, marks=pytest.mark.compiler)],
    ids=["eager", "compiled"],
)
def test_a_penalty_on_a_module_that_synchronized_layers_feed(is_wrapped, is_compiled):
    run_ranks(2, penalty_on_a_later_module, is_wrapped, is_compiled)


def without_the_lead(rank):
    unordered = mock.patch.object(backward_order, "_LEAD", -20_000)
    with unordered, pytest.raises(RuntimeError, match="in the same order"):
        penalty_on_a_later_module(rank)


def test_that_penalty_falls_out_of_step_unless_the_device_counts_ahead():
    run_ranks(2, without_the_lead)


def recomputations_in_turn(rank):
    layer, events = ddpnorm.SyncBatchNorm(WIDTH).double(), []

    def block(x, index):
        events.append(index)
        return layer(x).sin()

    inputs = [seeded(index, 3, WIDTH).requires_grad_() for index in range(3)]
    for index, x in enumerate(inputs):
        x.register_hook(lambda _, index=index: events.append(f"gradient {index}"))
    total = sum(checkpoint(block, x, i, use_reentrant=False) for i, x in enumerate(inputs))
    events.clear()
    total.sum().backward()
    return events


def test_without_a_penalty_one_checkpoint_is_finished_before_the_next_is_recomputed():
    expected = [2, "gradient 2", 1, "gradient 1", 0, "gradient 0"]
    assert run_ranks(2, recomputations_in_turn) == [expected] * 2


def test_a_ctx_that_has_outlived_its_node_is_passed_over():
    contexts = []

    class Kept(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            contexts.append(ctx)
            return x.clone()

    leaf = torch.ones((), requires_grad=True)
    Kept.apply(leaf)
    alive = Kept.apply(leaf)
    leaf.register_hook(lambda _: autograd.renumber_when_task_ends(list(map(weakref.ref, contexts))))
    leaf.backward()
    assert alive.grad_fn._sequence_nr() == 1
