"""CUDA tensors with no GPU behind them, and the code that Inductor would write for an H100."""

import contextlib
import re
import types
from unittest import mock

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

GPU = torch.device("cuda", 0)
needs_cuda_build = pytest.mark.skipif(not torch.version.cuda, reason="needs torch built for CUDA")

_H100 = types.SimpleNamespace(
    name="H100",
    gcnArchName="",
    major=9,
    minor=0,
    warp_size=32,
    multi_processor_count=132,
    regs_per_multiprocessor=1 << 16,
    max_threads_per_multi_processor=2048,
    max_threads_per_block=1024,
    shared_memory_per_block=48 << 10,
    L2_cache_size=50 << 20,
    total_memory=80 << 30,
)


@contextlib.contextmanager
def fake_tensors():
    """Operators check their arguments' devices, and compute nothing."""
    with (
        mock.patch("torch._subclasses.fake_tensor.init_gpu_context"),
        FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True) as mode,
    ):
        yield mode


def compiled_graphs(function, *inputs):
    """The forward and backward graphs that AOTAutograd would hand to Inductor."""
    from torch._dynamo.backends.common import aot_autograd
    from torch._functorch.partitioners import min_cut_rematerialization_partition
    from torch._inductor.decomposition import select_decomp_table

    graphs = []

    def keep(graph, _):
        graphs.append(graph)
        return torch._functorch.aot_autograd.make_boxed_func(graph.forward)

    backend = aot_autograd(
        fw_compiler=keep,
        decompositions=select_decomp_table(),
        partition_fn=min_cut_rematerialization_partition,
        keep_inference_input_mutations=True,
    )
    output = torch.compile(function, backend=backend, fullgraph=True, dynamic=False)(*inputs)
    if output.requires_grad:
        output.backward(torch.ones_like(output))
    return graphs


def triton_launches(graph):
    """Moves a graph from the CPU to the GPU, and counts the launches in Inductor's code for it."""
    from torch._inductor.debug import DebugContext
    from torch._inductor.fx_passes.post_grad import post_grad_passes
    from torch._inductor.graph import GraphLowering
    from torch._inductor.virtualized import V
    from torch.fx.passes.fake_tensor_prop import FakeTensorProp

    with _as_if_on_an_h100():
        with fake_tensors() as mode:
            inputs = _move_to_gpu(graph)
        with (
            V.set_fake_mode(mode),
            mock.patch("torch._subclasses.fake_tensor.init_gpu_context"),
            torch.no_grad(),
            DebugContext(),
        ):
            FakeTensorProp(graph, mode=mode).propagate_dont_convert_inputs(*inputs)
            post_grad_passes(graph, False)
            lowering = GraphLowering(graph, example_inputs=inputs, shape_env=mode.shape_env)
            with V.set_graph_handler(lowering), V.set_extern_kernel_nodes([]):
                lowering.run(*inputs)
                code = lowering.codegen()[0].value
    return len(re.findall(r"triton_\w+\.run\(|^ +\w+\.copy_\(", code, re.MULTILINE))


def _move_to_gpu(graph):
    inputs = []
    for node in graph.graph.nodes:
        if node.op == "placeholder":
            old = node.meta["val"]
            inputs.append(torch.empty_strided(old.shape, old.stride(), dtype=old.dtype, device=GPU))
        if "device" in node.kwargs:
            node.update_kwarg("device", GPU)
        for stale in ("val", "tensor_meta", "eager_input_vals"):
            node.meta.pop(stale, None)
    graph.recompile()
    return inputs


@contextlib.contextmanager
def _as_if_on_an_h100():
    interface = "torch._dynamo.device_interface.CudaInterface"
    answers = {
        f"{interface}.Worker.get_device_properties": _H100,
        f"{interface}.get_device_properties": _H100,
        f"{interface}.get_compute_capability": 90,
        f"{interface}.raise_if_triton_unavailable": None,
        "torch.cuda.get_device_properties": _H100,
        "torch.cuda.get_device_capability": (9, 0),
        "torch.cuda.current_device": 0,
        "torch._inductor.scheduler.has_triton": True,
        "torch.utils._triton.triton_hash_with_backend": "none",
    }
    settings = {"compile_threads": 1, "pattern_matcher": False, "layout_optimization": False}
    with contextlib.ExitStack() as stack:
        for name, answer in answers.items():
            stack.enter_context(mock.patch(name, return_value=answer))
        stack.enter_context(torch._inductor.config.patch(settings))
        yield
