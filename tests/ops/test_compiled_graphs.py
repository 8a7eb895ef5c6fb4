"""What a compiled graph holds, and what it would be on a GPU."""

import contextlib
import functools

import pytest
import torch
from torch import nn
from torch._dynamo.utils import counters
from torch.utils.checkpoint import checkpoint

import ddpnorm

from ..fake_gpu import GPU, compiled_graphs, fake_tensors, needs_cuda_build, triton_launches
from ..ranks import run_ranks
from ..support import EVERY_LAYER

pytestmark = pytest.mark.compiler

LAYERS = pytest.mark.parametrize("name", EVERY_LAYER)
MODES = pytest.mark.parametrize("training", [True, False], ids=["train", "eval"])


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def call_of(name, device, training):
    with torch.device(device):
        make, call = EVERY_LAYER[name]
        return functools.partial(call, make().train(training))


def nodes_of(graphs):
    modules = [module for graph in graphs for module in graph.modules()]
    return [node for module in modules if hasattr(module, "graph") for node in module.graph.nodes]


def our_operators(graphs):
    return {node.target for node in nodes_of(graphs) if str(node.target).startswith("ddpnorm.")}


def devices(graphs):
    values = [node.meta.get("val") for node in nodes_of(graphs)]
    return {value.device for value in values if isinstance(value, torch.Tensor)}


@needs_cuda_build
@LAYERS
@MODES
def test_a_gpus_graph_has_no_python_and_nothing_on_the_cpu(name, training):
    with fake_tensors(), torch.no_grad():  # autograd would look for a real GPU
        call, input = call_of(name, GPU, training), torch.empty(4, 3, 5, 5, device=GPU)
        graphs = compiled_graphs(lambda input: call(input), input)
    assert devices(graphs) == {GPU}
    assert not our_operators(graphs)


@LAYERS
@MODES
def test_nor_has_its_backward(name, training):
    """Here the meta device is the one that isn't the CPU."""
    call, input = call_of(name, "meta", training), torch.empty(4, 3, 5, 5, device="meta")
    graphs = compiled_graphs(lambda input: call(input), input.requires_grad_())
    assert len(graphs) == 2
    assert devices(graphs) == {torch.device("meta")}
    assert not our_operators(graphs)


@needs_cuda_build
@LAYERS
def test_in_a_checkpoint_the_operators_take_a_gpus_tensors_and_forbid_capture(name):
    graphs = []
    with fake_tensors(), torch.no_grad():
        call, input = call_of(name, GPU, True), torch.empty(4, 3, 5, 5, device=GPU)

        def region(_):
            graphs.extend(compiled_graphs(lambda input: call(input), input))

        checkpoint(region, torch.ones(1, requires_grad=True), use_reentrant=True)
    assert torch.ops.ddpnorm.read.default in our_operators(graphs)
    for operator in (torch.ops.ddpnorm.read.default, torch.ops.ddpnorm.write.default):
        assert torch.Tag.cudagraph_unsafe in operator.tags


def test_a_checkpoint_inside_needs_operators_only_on_older_torch():
    model = nn.Sequential(ddpnorm.BatchNorm1d(3), nn.Tanh())
    graphs = []

    def keep(graph, _):
        graphs.append(graph)
        return graph

    with torch._inductor.config.patch(force_disable_caches=True), contextlib.ExitStack() as stack:
        stack.enter_context(pytest.MonkeyPatch.context()).setattr(
            "torch._inductor.compile_fx.compile_fx", lambda graph, inputs, **_: keep(graph, inputs)
        )
        torch.compile(lambda x: checkpoint(model, x, use_reentrant=False), fullgraph=True)(
            torch.randn(4, 3)
        )
    assert graphs and bool(our_operators(graphs)) == (torch.__version__ < "2.13")


def _operators_under_a_wrapper(rank, wrapper):
    graphs = []
    model = nn.Sequential(nn.Linear(3, 3), ddpnorm.SyncBatchNorm(3))
    compiled = torch.compile(wrapper(model), backend=lambda graph, _: graphs.append(graph) or graph)
    compiled(torch.randn(4, 3)).sin().sum().backward()
    return bool(graphs), list(map(str, our_operators(graphs)))


@pytest.mark.parametrize("package", [ddpnorm, nn.parallel], ids=["ours", "torchs"])
def test_a_wrapper_needs_no_operator(package):
    results = run_ranks(2, _operators_under_a_wrapper, package.DistributedDataParallel)
    assert results == [(True, [])] * 2


@needs_cuda_build
@MODES
@pytest.mark.parametrize("layers", [1, 2])
@pytest.mark.parametrize("shape", [(4, 8, 6, 6), (32, 64, 56, 56)], ids=["small", "large"])
def test_a_batch_norm_makes_at_most_one_launch_more_than_torchs(shape, layers, training):
    def launches(package):
        blocks = [(package.BatchNorm2d(shape[1]), nn.ReLU()) for _ in range(layers)]
        model = nn.Sequential(*sum(blocks, ())).train(training)
        graphs = compiled_graphs(lambda x: model(x), torch.empty(shape, requires_grad=True))
        return list(map(triton_launches, graphs))

    (forward, backward), (torchs_forward, torchs_backward) = launches(ddpnorm), launches(nn)
    assert 0 < forward <= torchs_forward + (1 if training else layers)
    assert 0 < backward <= torchs_backward + 1


@pytest.mark.skipif(
    not torch._functorch.config.enable_autograd_cache, reason="this torch has that cache off"
)
def test_aot_autograds_cache_is_used():
    model = nn.Sequential(ddpnorm.spectral_norm(nn.Linear(6, 6)), ddpnorm.BatchNorm1d(6))
    for _ in range(2):
        torch.compiler.reset()
        counters.clear()
        torch.compile(model)(torch.randn(8, 6)).sum().backward()
        assert not counters["aot_autograd"]["autograd_cache_bypass"]
    assert counters["aot_autograd"]["autograd_cache_hit"] == 1
