"""One float64 process with torch's layers, doing the work of every rank."""

import copy

import torch
import torch.distributed as dist
from torch import nn

WIDTH = 4


def seeded(seed, *shape):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(*shape, dtype=torch.float64, generator=generator)


def shard(rank, step=0):
    """Shifted and of unequal sizes, so that no rank's gradient can pass for the mean."""
    return seeded(100 * step + rank, 5 + rank, WIDTH) + rank / 2


def ranks():
    return range(dist.get_world_size())


def build(factory, seed=0):
    """A model and its twin for the oracle."""
    torch.manual_seed(seed)
    model = factory().double()
    return model, copy.deepcopy(model)


def mlp():
    return nn.Sequential(nn.Linear(WIDTH, 6), nn.Tanh(), nn.Linear(6, WIDTH))


def run_every_rank(scenario, twin, step=0):
    """Leave in `twin` the gradient of the mean of all ranks' losses."""
    twin.zero_grad()
    for rank in ranks():
        scenario(twin, shard(rank, step), rank, step)
    for parameter in twin.parameters():
        if parameter.grad is not None:
            parameter.grad = parameter.grad.detach() / len(ranks())


def assert_close(actual, expected, name=""):
    torch.testing.assert_close(
        actual, expected, rtol=1e-10, atol=1e-12, msg=lambda message: f"{name}: {message}"
    )


def assert_same_gradients(model, twin):
    pairs = zip(model.parameters(), twin.named_parameters(), strict=True)
    for actual, (name, expected) in pairs:
        assert (actual.grad is None) == (expected.grad is None), name
        if expected.grad is not None:
            assert actual.grad.layout == expected.grad.layout, name
            assert_close(actual.grad.to_dense(), expected.grad.to_dense(), name)


@torch.no_grad()
def descend(*models):
    for model in models:
        for parameter in model.parameters():
            if parameter.grad is not None:
                parameter -= 0.05 * parameter.grad


def from_every_rank(tensor):
    copies = [torch.empty_like(tensor) for _ in ranks()]
    dist.all_gather(copies, tensor.detach().contiguous())
    return copies


def collectives_so_far():
    """As the process group counts them, so those made from C++ are included."""
    return dist.group.WORLD._get_sequence_number_for_group()
