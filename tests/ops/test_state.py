"""Nothing that happens between a forward and its backward can change the gradient."""

import copy
import random

import pytest
import torch
from torch import nn

import ddpnorm

from ..ranks import run_ranks
from ..support import assert_same, gradients, images, small_network, torchs_network


def pure_call(torchs, input):
    """Call torch's layers on buffers of their own, which no later call can touch."""
    buffers = {name: buffer.clone() for name, buffer in torchs.named_buffers()}
    output = torch.func.functional_call(torchs, buffers, input)
    for name, buffer in torchs.named_buffers():
        buffer.copy_(buffers[name])
    return output


@pytest.mark.parametrize("seed", range(8))
def test_any_sequence_of_calls_gives_the_exact_gradient(device, seed):
    model, torchs, choose = small_network().to(device), torchs_network(), random.Random(seed)
    pending = []
    for _ in range(25):
        action = choose.choice(["call", "call", "switch", "no_grad", "overwrite", "backward"])
        input = images()
        if action == "call":
            pending.append((model(input.to(device)), pure_call(torchs, input), input))
        elif action == "switch":
            model.train(not model.training), torchs.train(not torchs.training)
        elif action == "no_grad":
            with torch.no_grad():
                model(input.to(device)), pure_call(torchs, input)
        elif action == "overwrite":
            state = {k: v * 1.1 for k, v in torchs.named_buffers() if v.is_floating_point()}
            model.load_state_dict(state, strict=False), torchs.load_state_dict(state, strict=False)
        elif pending:
            *outputs, input = choose.choice(pending)
            actual, expected = (
                torch.autograd.grad(y.sin().sum(), [input, *m.parameters()], retain_graph=True)
                for y, m in zip(outputs, (model, torchs), strict=True)
            )
            assert_same(actual, expected)
        assert_same(model.state_dict(), torchs.state_dict())


def test_a_gradient_penalty(device):
    model, torchs, input = small_network().to(device), torchs_network(), images()
    for network, where in ((model, device), (torchs, "cpu")):
        score = network(input.to(where)).sin().sum()
        (slope,) = torch.autograd.grad(score, input, create_graph=True)
        network(images(device=where) * 0 + 1)  # the state moves on before the backward
        (score + slope.square().sum()).backward()
    assert_same(gradients(model), gradients(torchs))


def test_functional_call_updates_the_buffers_that_it_is_given(device):
    model, torchs, input = small_network().to(device), torchs_network(), images()
    buffers = copy.deepcopy(dict(model.named_buffers()))
    torch.func.functional_call(model, buffers, input.to(device))
    assert_same(dict(model.named_buffers()), dict(torchs.named_buffers()))
    torchs(input)
    assert_same(buffers, dict(torchs.named_buffers()))


def _two_forwards_under_torchs_ddp(rank, eval_forwards):
    """The gradients under DDP, and this rank's own from torch's layers that DDP can't touch."""
    with ddpnorm.use_backend("native"):
        model, torchs = small_network(), torchs_network()
        wrapped = nn.parallel.DistributedDataParallel(model)
        torch.manual_seed(rank)
        if eval_forwards:
            with torch.no_grad():
                wrapped(images() + rank)  # the ranks' statistics now differ
            wrapped.eval(), torchs.eval()

        # Follow each broadcast, by taking the buffers just as the model finds them.
        def follow(module, _):
            torchs.load_state_dict(dict(module.named_buffers()), strict=False)

        model.register_forward_pre_hook(follow)
        loss = expected = 0
        for input in (images(), images()):
            loss = loss + wrapped(input).sin().sum()
            expected = expected + pure_call(torchs, input).sin().sum()
        loss.backward()
        expected.backward()
    return gradients(model), gradients(torchs)


@pytest.mark.parametrize(
    "eval_forwards", [False, True], ids=["real_and_fake", "eval_after_no_grad"]
)
def test_ddps_buffer_broadcast_cannot_reach_a_pending_backward(eval_forwards):
    results = run_ranks(2, _two_forwards_under_torchs_ddp, eval_forwards)
    first, second = (expected for _, expected in results)
    for actual, _ in results:
        assert_same(actual, {name: (first[name] + second[name]) / 2 for name in first})
