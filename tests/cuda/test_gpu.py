"""What only a real GPU can show: streams, graphs, autocast, devices and NCCL."""

import copy
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import ddpnorm
from builder.ninja import ROOT
from ddpnorm.backends import selection
from ddpnorm.distributed import sync_batch_norm

from ..ranks import run_ranks
from ..support import (
    EVERY_LAYER,
    assert_identical,
    assert_same,
    error,
    gradients,
    images,
    small_network,
    snapshot,
    torchs_network,
)

pytestmark = [
    pytest.mark.cuda,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU is visible"),
]
two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")

_BUSY_CYCLES = 100_000_000  # for torch.cuda._sleep: some tens of milliseconds


@pytest.fixture(autouse=True)
def _kernels():
    with ddpnorm.use_backend("native"):
        yield


class Layers(nn.Module):
    """Each operation at a size of several launches, with no other library's kernels between."""

    def __init__(self):
        super().__init__()
        self.linear = ddpnorm.parametrizations.spectral_norm(nn.Linear(9000, 96, bias=False))
        self.norm = ddpnorm.BatchNorm1d(3, momentum=None)

    def forward(self, input):
        return self.norm((input * self.linear.weight).view(32, 3, 9000))


def make(device="cuda"):
    torch.manual_seed(0)
    return Layers().to(device), torch.randn(96, 9000).to(device)


def step(model, input):
    output = model(input)
    loss = (output * input.view_as(output)).sum()
    return output.detach(), torch.autograd.grad(loss, list(model.parameters()))


def train(model, input, steps=3):
    return [step(model, input) for _ in range(steps)][-1], snapshot(model)


def test_the_first_use_leaves_the_random_state_alone():
    before = torch.get_rng_state(), torch.cuda.get_rng_state()
    selection.open_device(0)
    assert_identical((torch.get_rng_state(), torch.cuda.get_rng_state()), before)


def test_work_is_ordered_on_a_side_stream():
    expected = train(*make())
    model, input = make()
    late = torch.full_like(input, torch.nan)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(_BUSY_CYCLES)  # a kernel on another stream would read the NaNs
        actual = train(model, late.copy_(input))
    torch.cuda.synchronize()
    assert_identical(actual, expected)


def test_threads_on_their_own_streams():
    expected = train(*make(), steps=20)
    jobs = [make() for _ in range(4)]
    torch.cuda.synchronize()

    def work(job):
        with ddpnorm.use_backend("native"), torch.cuda.stream(torch.cuda.Stream()):
            return train(*job, steps=20)

    with ThreadPoolExecutor(len(jobs)) as pool:
        results = list(pool.map(work, jobs))
    torch.cuda.synchronize()
    assert_identical(results, [expected] * len(jobs))


def warm_up_and_replay(step, model, input, replays):
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        step(model, input)
    with torch.cuda.graph(graph, stream=stream):
        results = step(model, input)
    for _ in range(replays):
        graph.replay()
    return results


def test_a_graph_replays_the_step_and_its_state():
    expected = train(*make(), steps=4)
    model, input = make()
    results = warm_up_and_replay(step, model, input, replays=3)
    assert_identical((results, snapshot(model)), expected)


def test_a_graph_replays_a_cached_block():
    def cached_step(model, input):
        with ddpnorm.cached(model):
            loss = model(model(input)).sin().sum()
        return torch.autograd.grad(loss, list(model.parameters()))

    model, twin, input = small_network().cuda(), small_network().cuda(), images(device="cuda")
    expected = [cached_step(twin, input) for _ in range(3)][-1]
    results = warm_up_and_replay(cached_step, model, input, replays=2)
    assert_same((results, snapshot(model)), (expected, snapshot(twin)))


def test_reduce_overhead_captures_every_layer():
    from torch._dynamo.utils import counters

    def history(compile):
        torch.manual_seed(0)
        layers = nn.ModuleList(make() for make, _ in EVERY_LAYER.values()).double().cuda()

        def loss(input):
            pairs = zip(layers, EVERY_LAYER.values(), strict=True)
            return sum(call(layer, input).sin().sum() for layer, (_, call) in pairs)

        loss, results = compile(loss), []
        for _ in range(5):  # it warms up, records, and then replays
            torch.compiler.cudagraph_mark_step_begin()
            grads = torch.autograd.grad(loss(images(device="cuda")), list(layers.parameters()))
            results.append(([grad.clone() for grad in grads], snapshot(layers)))
        return results

    counters.clear()
    with ddpnorm.use_backend("auto"):
        actual = history(lambda f: torch.compile(f, mode="reduce-overhead", fullgraph=True))
    assert not counters["inductor"]["cudagraph_skips"]
    assert_same(actual, history(lambda f: f), 1e-8)


@pytest.mark.parametrize("gpus", [[0, 0], pytest.param([0, 1], marks=two_gpus)], ids=str)
def test_data_parallel(gpus):
    results, input = [], images(8, "cuda")
    for model in (small_network().cuda(), torchs_network().cuda()):
        # Replicas on one device would share their buffers, and race to update them.
        output = nn.DataParallel(model.train(gpus != [0, 0]), gpus)(input)
        output.sin().sum().backward()
        results.append((output, gradients(model), model.state_dict()))
    assert_same(*results, 1e-8)


def _wrapped_steps(rank, captured):
    """The gradients and state after 15 steps, wrapped and not."""
    results, stream = [], torch.cuda.Stream()
    for wrap in (ddpnorm.DistributedDataParallel, None):
        model, input = make()
        torch.cuda.synchronize()
        with ddpnorm.use_backend("native"), torch.cuda.stream(stream):
            call = wrap(model, device_ids=[0]) if wrap else model

            def step(call=call, input=input):
                call.zero_grad()
                call(input).sin().sum().backward()

            for _ in range(12):  # torch asks for 11 before it captures its own wrapper
                step()
            if wrap and captured:
                graph = torch.cuda.CUDAGraph()
                with torch.cuda.graph(graph, stream=stream):
                    step()
                step = graph.replay
            for _ in range(3):
                step()
        torch.cuda.synchronize()
        results.append((gradients(model), snapshot(model)))
    return results


@pytest.mark.parametrize("captured", [False, True], ids=["eager", "captured"])
def test_the_wrapper_on_one_nccl_rank(captured):
    (results,) = run_ranks(1, _wrapped_steps, captured, backend="nccl")
    assert_identical(*results)


def test_the_host_never_waits():
    model, input = make()
    step(model, input)
    torch.cuda.synchronize()
    torch.cuda._sleep(10 * _BUSY_CYCLES)
    slept = torch.cuda.current_stream().record_event()
    step(model, input)
    assert not slept.query()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_autocast(dtype):
    if dtype is torch.bfloat16 and torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("this GPU has no bfloat16 convolutions")
    exact = small_network().cuda()
    mixed = copy.deepcopy(exact).float()
    input, grad = torch.randn(2, 16, 3, 12, 12, device="cuda")
    expected = exact(input.double())
    with torch.autocast("cuda", dtype):
        output = mixed(input)
    expected.backward(grad.double())
    output.backward(grad.to(dtype))

    assert output.dtype is dtype
    assert {tensor.dtype for tensor in mixed.buffers()} == {torch.float32, torch.int64}
    limit = 8 * torch.finfo(dtype).eps
    assert error(output, expected) < limit
    for name, wanted in gradients(exact).items():
        assert error(gradients(mixed)[name], wanted) < limit, name


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_more_than_2_to_the_31_elements(layout):
    if torch.cuda.mem_get_info()[0] < 16 << 30:
        pytest.skip("needs 16 GiB of free GPU memory")
    tile = torch.randn(1, 8, 256, 256, device="cuda").half()
    input = torch.empty(4100, 8, 256, 256, dtype=torch.half, device="cuda", memory_format=layout)
    with torch.no_grad():
        output = ddpnorm.BatchNorm2d(8).cuda()(input.copy_(tile))
    expected = F.batch_norm(tile.float(), None, None, training=True).half()
    torch.testing.assert_close(output[-1:], expected)
    torch.testing.assert_close(output[:1], expected)


@two_gpus
def test_a_tensor_on_another_device_than_the_current_one():
    assert_same(train(*make("cuda:1")), train(*make("cuda:0")), 0)
    assert torch.cuda.current_device() == 0


@two_gpus
def test_a_reentrant_checkpoint_that_spans_two_gpus():
    run_ranks(1, _across_two_gpus, backend="nccl")


class _TwoStages(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.stages = nn.ModuleList(nn.Linear(4, 4, device=f"cuda:{i}") for i in (0, 1, 1))

    def forward(self, input):
        def across(input):
            return self.stages[1](self.stages[0](input).to("cuda:1"))

        return self.stages[2](checkpoint(across, input, use_reentrant=True))


def _across_two_gpus(rank):
    model, twin = _TwoStages(), _TwoStages()
    wrapper, input = ddpnorm.DistributedDataParallel(model), torch.randn(3, 4, device="cuda:0")
    for call in [wrapper, twin] * 3:
        call(input.requires_grad_()).sin().sum().backward()
    assert_same(gradients(model), gradients(twin), 1e-5)


@two_gpus
def test_no_context_is_left_on_gpu_0():
    code = """
import torch, ddpnorm
with ddpnorm.use_backend("native"):
    ddpnorm.BatchNorm1d(3).to("cuda:1")(torch.randn(8, 3, device="cuda:1"))
print(torch._C._cuda_hasPrimaryContext(0), torch._C._cuda_hasPrimaryContext(1))
"""
    output = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True)
    assert output.split() == ["False", "True"]


def _batch():
    return torch.randn(
        2, 7, 3, 9000, dtype=torch.float64, generator=torch.Generator().manual_seed(0)
    )


def _synchronized_step(rank, sizes):
    torch.cuda.set_device(rank)
    input, grad = (tensor.split(sizes)[rank].cuda() for tensor in _batch())
    layer = ddpnorm.SyncBatchNorm(3, dtype=torch.float64, device="cuda")
    # A group of one rank would skip the collectives, and many machines have one GPU.
    always = mock.patch.object(sync_batch_norm, "group_to_sync", lambda _: dist.group.WORLD)
    with ddpnorm.use_backend("native"), always:
        output = layer(input.requires_grad_())
        output.backward(grad)
    return [tensor.detach().cpu() for tensor in (output, input.grad, layer.running_var)]


@pytest.mark.parametrize(
    "sizes", [(7,), pytest.param((5, 2), marks=two_gpus), pytest.param((0, 7), marks=two_gpus)]
)
def test_nccl(sizes):
    input, grad = _batch()
    torchs = nn.BatchNorm1d(3, dtype=torch.float64)
    output = torchs(input.requires_grad_())
    output.backward(grad)
    results = run_ranks(len(sizes), _synchronized_step, sizes, backend="nccl")
    outputs, grads, variances = zip(*results, strict=True)
    assert_same((torch.cat(outputs), torch.cat(grads)), (output.detach(), input.grad))
    assert_same(variances, (torchs.running_var,) * len(sizes))
