"""FSDP2, tensor parallelism and pipelines, each against one process in float64."""

import copy
import re
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.distributed import pipelining
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import (
    DTensor,
    Replicate,
    Shard,
    distribute_module,
    distribute_tensor,
)
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import ddpnorm

from ..ranks import run_ranks
from ..support import SPECTRAL_APIS
from .oracle import WIDTH, assert_close, build, descend, seeded

needs_fsdp = pytest.mark.skipif(
    not hasattr(torch.cpu.Stream, "record_event"), reason="this torch shards only on GPUs"
)
needs_batched_sends = pytest.mark.skipif(
    not hasattr(pipelining.schedules, "_wait_batch_p2p"),
    reason="this torch waits for only one of a batch of sends and receives, which hangs on gloo",
)


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def assert_same_model(model, twin):
    def everything(model):
        grads = {f"{name}.grad": p.grad for name, p in model.named_parameters()}
        return {name: whole(tensor) for name, tensor in (model.state_dict() | grads).items()}

    assert_close(everything(model), everything(twin))


def block():
    hook, parametrization = (torchs for _, torchs in SPECTRAL_APIS.values())
    first, last = nn.Linear(WIDTH, 5, bias=False).double(), nn.Linear(5, WIDTH).double()
    return nn.Sequential(hook(first), nn.BatchNorm1d(5), nn.Tanh(), parametrization(last))


def sharded(model):
    mesh = init_device_mesh("cpu", (2,))
    for module in (model[0], model[3], model):
        fully_shard(module, mesh=mesh)
    return model


def fsdp_trains(rank):
    model, twin = build(block)
    if rank:
        model[0].weight_u.normal_(), model[3].parametrizations.weight[0]._v.normal_()
    ddpnorm.sync_buffers(sharded(ddpnorm.convert(model, sync=True)))
    for step in range(3):
        x = seeded(step, 8, WIDTH)
        model.zero_grad(), twin.zero_grad()
        with ddpnorm.use_backend("native"):
            model(x.chunk(2)[rank]).sin().mean().backward()
        twin(x).sin().mean().backward()
        assert_same_model(model, twin)
        descend(model, twin)


def fsdp_recalibrates(rank):
    model, twin = build(block)
    batches = [seeded(step, 8, WIDTH) for step in range(2)]
    ddpnorm.recalibrate(sharded(ddpnorm.convert(model)), [x.chunk(2)[rank] for x in batches])
    first = twin[0].weight_orig / torch.linalg.matrix_norm(twin[0].weight_orig, 2)
    seen = torch.cat(batches) @ first.T
    torch.testing.assert_close(model[1].running_mean, seen.mean(0))
    torch.testing.assert_close(model[1].running_var, seen.var(0))
    last, norm = twin[3].parametrizations.weight.original, model[3].parametrizations.weight[0]
    torch.testing.assert_close(norm._u @ last @ norm._v, torch.linalg.matrix_norm(last, 2))

    # A rank that fails or ends early would otherwise leave the other in FSDP's all-gather.
    for own, message in [
        ([batches[0][:, rank:]], "shapes cannot" if rank else r"failed on ranks \[1\]"),
        (batches[rank:], "as many batches"),
    ]:
        model = build(block)[0]
        model[1] = nn.Identity()
        before = copy.deepcopy(list(model.buffers()))
        with pytest.raises(RuntimeError, match=message):
            ddpnorm.recalibrate(sharded(model), own)
        assert all(map(torch.equal, model.buffers(), before))


def fsdp(rank):
    fsdp_trains(rank)
    fsdp_recalibrates(rank)


@needs_fsdp
def test_fully_shard():
    run_ranks(2, fsdp)


def test_recalibrate_names_a_weight_that_zero_3_has_partitioned():
    model = nn.Sequential(ddpnorm.spectral_norm(nn.Linear(3, 3)))
    model[0].weight_orig.data, model[0].weight_orig.ds_id = torch.empty(0), 0
    with pytest.raises(NotImplementedError, match=r"weight of 0 .* ZeRO-3"):
        ddpnorm.recalibrate(model, [])


class Messages(TorchDispatchMode):
    """Notes the size of what each collective sends."""

    def __init__(self):
        super().__init__()
        self.sizes = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented
        if "c10d" in func.namespace and func.__name__.startswith(("all_", "reduce_")):
            self.sizes.append(args[0].numel())
        return func(*args, **(kwargs or {}))


def feed_forward():
    return nn.Sequential(nn.Linear(12, 16), nn.Tanh(), nn.Linear(16, 12))


def parallel_linear_layers(rank, mesh, ours, torchs):
    model, twin = build(feed_forward)
    parallelize_module(model, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
    for each, norm, seed in ((model, ours, rank), (twin, torchs, 0)):
        torch.manual_seed(seed)
        norm(each[0]), norm(each[2])

    def in_a_block(x):
        with ddpnorm.cached(model):
            return model(x)

    calls = [model, in_a_block, lambda x: checkpoint(model, x, use_reentrant=False), model]
    for step, call in enumerate(calls):
        x = seeded(step, 1, 12)
        for each in (model, twin):
            each.train(step < 3).zero_grad()
        with Messages() as messages:
            output = call(x)
            output.sin().sum().backward()
        assert 0 < max(messages.sizes) <= 16
        expected = twin(x)
        expected.sin().sum().backward()
        assert_close(output + 0, expected)
        assert_same_model(model, twin)
        descend(model, twin)


def any_placement(mesh, api, placement, options):
    """A convolution's weight with sizes that the ranks don't divide, and a second derivative."""
    model, twin = build(lambda: api(nn.Conv1d(3, 5, 3).double(), **options))

    def partition(name, module, mesh):
        for name, p in module.named_parameters(recurse=False):
            if p.dim() > 1:
                setattr(module, name, nn.Parameter(distribute_tensor(p, mesh, [placement])))

    distribute_module(model, mesh, partition)
    for training in (False, True, True):
        results = []
        for each in (model, twin):
            for hook in each.train(training)._forward_pre_hooks.values():
                hook(each, ())
            weight, (original,) = each.weight, [p for p in each.parameters() if p.dim() > 1]
            (grad,) = torch.autograd.grad(weight.sin().sum(), original, create_graph=True)
            (second,) = torch.autograd.grad(grad.square().sum(), original)
            results.append(list(map(whole, (weight, grad, second, *each.buffers()))))
        assert_close(*results)


def tensor_parallel(rank):
    mesh = init_device_mesh("cpu", (2,))
    for ours, torchs in SPECTRAL_APIS.values():
        parallel_linear_layers(rank, mesh, ours, torchs)
        options = [{}, {"dim": 1}, {"target": 0.1, "clip": True}]
        for placement, own in zip([Replicate(), Shard(0), Shard(1)], options, strict=True):
            any_placement(mesh, ours, placement, own)

    layer = distribute_module(ddpnorm.spectral_norm(nn.Conv1d(2, 2, 1), input_size=3), mesh)
    with pytest.raises(NotImplementedError, match="input_size"):
        layer(torch.ones(1, 2, 3))


def test_tensor_parallel():
    run_ranks(2, tensor_parallel)


def pipeline(rank, name):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("stage", "replica"))
    (index, replica), replicas = mesh.get_coordinate(), mesh.get_group("replica")
    models, twin = build(lambda: nn.Sequential(block(), block()))
    model = ddpnorm.convert(models[index], sync=True, process_group=replicas)
    net = ddpnorm.DistributedDataParallel(model, process_group=replicas)
    stage = pipelining.PipelineStage(
        net, index, 2, torch.device("cpu"), group=mesh.get_group("stage")
    )
    schedule = getattr(pipelining, name)(
        [stage] if "Bubble" in name else stage, 2, loss_fn=lambda y, _: y.sin().mean()
    )
    for step in range(3):
        x = seeded(step, 2, 2, 3, WIDTH)  # by microbatch, replica and sample
        model.zero_grad(), twin.zero_grad()
        inputs = [] if index else [x[:, replica].flatten(0, 1)]
        schedule.step(*inputs, target=torch.zeros(6) if index else None)
        if step == 0:  # It has also run the model to learn its shapes.
            model.load_state_dict(twin[index].state_dict())
            continue
        scale = 0.5 if getattr(schedule, "scale_grads", False) else 1
        for microbatch in x:
            (scale * twin(microbatch.flatten(0, 1)).sin().mean()).backward()
        assert_same_model(model, twin[index])
        descend(model, twin)


@pytest.mark.parametrize(
    "schedule",
    [
        "ScheduleGPipe",
        pytest.param("Schedule1F1B", marks=needs_batched_sends),
        pytest.param("ScheduleInterleavedZeroBubble", marks=needs_batched_sends),
    ],
)
def test_pipelines_of_two_stages_and_two_replicas(schedule):
    run_ranks(4, pipeline, schedule)


def run_the_example(rank, heading):
    sections = (Path(__file__).parents[2] / "docs/engines.md").read_text().split("\n## ")
    text = sections[0] + next(section for section in sections if section.startswith(heading))
    names = {}
    exec("".join(re.findall(r"^```py\n(.*?)^```", text, re.MULTILINE | re.DOTALL)), names)
    assert all(whole(p.grad).isfinite().all() for p in names["model"].parameters())


@pytest.mark.parametrize(
    "heading",
    [
        pytest.param("FSDP2", marks=needs_fsdp),
        "Tensor parallelism",
        pytest.param("Pipelines", marks=needs_batched_sends),
    ],
)
def test_the_examples_in_the_docs(heading):
    run_ranks(4, run_the_example, heading)
