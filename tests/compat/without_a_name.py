"""Takes each of torch's private names away in turn, and prints what then happens to each feature.

A forked process imports ddpnorm with the name deleted. Torch needs its own names, so that one is
then put back, where only torch can find it.
"""

import contextlib
import copy
import json
import multiprocessing
import pkgutil
import sys
import warnings
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import torch
import torch._dynamo
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint


def networks():
    from ..support import small_network, torchs_network

    return small_network(), torchs_network()


def step(model, call=None):
    torch.manual_seed(0)
    input = torch.randn(4, 3, 5, 5, dtype=torch.float64, requires_grad=True)
    (call or model)(input).sin().sum().backward()
    return input.grad, [parameter.grad for parameter in model.parameters()], model.state_dict()


def training():
    return tuple(map(step, networks()))


def evaluation():
    return tuple(step(model.eval()) for model in networks())


def checkpointing():
    ours, torchs = networks()
    calls = [lambda x, r=r: checkpoint(ours, x, use_reentrant=r) for r in (False, True)]
    return [copy.deepcopy(step(ours, c)) for c in calls], [
        copy.deepcopy(step(torchs)) for _ in calls
    ]


def conversion():
    import ddpnorm

    ours, torchs = networks()
    ddpnorm.convert(torchs)
    modules = [[type(module).__module__ for module in model.modules()] for model in (ours, torchs)]
    return torch.tensor(modules[0] == modules[1]), torch.tensor(True)


def transforms():
    ours, torchs = networks()
    expected = step(torchs)[0]
    torch.manual_seed(0)
    return torch.func.grad(lambda x: ours(x).sin().sum())(torch.randn_like(expected)), expected


def wrapping():
    import ddpnorm

    ours, torchs = networks()
    return step(ours, ddpnorm.DistributedDataParallel(ours)), step(torchs)


def synchronization():
    import ddpnorm

    def penalty(model):
        return lambda x: torch.autograd.grad(model(x).sin().sum(), x, create_graph=True)[0]

    ours, torchs = networks()
    ddpnorm.convert(ours, sync=True)
    # A group of one rank would skip the collectives.
    with mock.patch(
        "ddpnorm.distributed.sync_batch_norm.group_to_sync", lambda _: dist.group.WORLD
    ):
        return step(ours, penalty(ours))[0], step(torchs, penalty(torchs))[0]


def protection():
    import ddpnorm

    from ..tools.hand_written import Codebook

    plain = Codebook().double()
    ours = ddpnorm.protect(copy.deepcopy(plain))
    return (
        step(ours, lambda x: checkpoint(ours, x.transpose(1, 3), use_reentrant=False)),
        step(plain, lambda x: plain(x.transpose(1, 3))),
    )


def compilation():
    import ddpnorm

    ours, torchs = (nn.Sequential(kind.BatchNorm2d(3)).double() for kind in (ddpnorm, nn))
    return step(ours, torch.compile(ours, backend="eager", fullgraph=True)), step(torchs)


FEATURES = [training, evaluation, checkpointing, conversion, transforms, wrapping, compilation]
FEATURES += [synchronization, protection]


@contextlib.contextmanager
def deleted(name):
    path, _, attribute = name.rpartition(".")
    owner = pkgutil.resolve_name(path)
    original = vars(owner).get(attribute)
    if original is not None:  # or else it is inherited from a class that can't be changed
        delattr(owner, attribute)
    yield
    if original is not None:
        setattr(owner, attribute, original)


def outcomes_without(name):
    resolve = pkgutil.resolve_name

    def resolve_others(wanted):
        if wanted == name:
            raise AttributeError(name)
        return resolve(wanted)

    with contextlib.nullcontext() if name is None else deleted(name):
        mock.patch("pkgutil.resolve_name", resolve_others).start()
        from ddpnorm import _compat

    outcomes = {}
    dist.init_process_group("gloo", store=dist.HashStore(), world_size=1, rank=0)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for feature in FEATURES:
            try:
                torch.testing.assert_close(*feature(), rtol=1e-10, atol=1e-10)
                outcomes[feature.__name__] = "exact"
            except Exception as error:
                outcomes[feature.__name__] = f"{type(error).__name__}: {error}"
    said = [str(warning.message) for warning in caught]
    return {"features": outcomes, "warnings": said, "found": _compat.found}


def in_a_new_process(name):
    # After a fork torch makes its thread pool again, and gloo's threads would race to do so.
    context = multiprocessing.get_context("fork")
    with ProcessPoolExecutor(1, context, torch.set_num_threads, [1]) as pool:
        return pool.submit(outcomes_without, name).result()


if __name__ == "__main__":
    assert "ddpnorm" not in sys.modules
    torch.set_num_threads(1)
    layer = nn.BatchNorm1d(3)  # for the compiler's imports and tables, once for all
    warm_up = torch.compile(lambda x: checkpoint(layer, x, use_reentrant=False), backend="eager")
    warm_up(torch.ones(2, 3))
    torch.compiler.reset()
    whole = in_a_new_process(None)
    names = [name for name, present in whole["found"].items() if present]
    print(json.dumps({"": whole, **{name: in_a_new_process(name) for name in names}}))
