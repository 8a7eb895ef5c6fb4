"""`fuse` fuses what people write, saves the memory, and leaves all else as it was."""

import copy
import functools
import gc
import pickle
import re
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint, checkpoint_sequential
from torch.utils.flop_counter import FlopCounterMode

import ddpnorm
from ddpnorm._compat.storage import is_copy_on_write

from .. import backends
from ..support import FLOATS, assert_identical, assert_same, channels_last, error, images, randomize
from .test_fuse_programs import Halve, Square, as_a_later_call

RECOMPUTE = pytest.mark.parametrize("recompute", [False, True], ids=["kept", "recomputed"])


@pytest.fixture(params=["first call", "later call"])
def either_call(request):
    with as_a_later_call(request.param == "later call"):
        yield


EITHER_CALL = pytest.mark.usefixtures("either_call")


class Written(nn.Module):
    """A convolution, and then `rest(self, its output, its input)`."""

    def __init__(self, rest, norm=nn.BatchNorm2d):
        super().__init__()
        self.rest, self.act = rest, nn.ReLU()
        self.conv, self.last = nn.Conv2d(3, 3, 1, bias=False), nn.Conv2d(3, 3, 1)
        self.bn, self.other = randomize(norm(3)), randomize(norm(3))

    def forward(self, x):
        return self.rest(self, self.conv(x), x)


def basic_block(self, y, x):
    out = self.other(self.last(self.act(self.bn(y))))
    out += x
    return F.relu(out, inplace=True)


def network(norm=nn.BatchNorm2d):
    torch.manual_seed(0)
    stem = nn.Conv2d(3, 3, 1, bias=False), randomize(norm(3)), nn.SiLU()
    blocks = Written(basic_block, norm), Written(basic_block, norm)
    return nn.Sequential(*stem, *blocks, nn.Conv2d(3, 3, 1)).double()


def pair(model, recompute=False):
    return ddpnorm.fuse(copy.deepcopy(model), recompute=recompute), model


def step(model, input, call=None):
    input = input.detach().requires_grad_()
    output = (call or model)(input)
    output.sin().sum().backward()
    return output, input.grad, [p.grad for p in model.parameters()], model.state_dict()


def outcomes(model):
    return re.findall(r"\b((?:un)?fused)=['\"](.*?)['\"][,)]", repr(model))


def fusions(model):
    return [text if kind == "fused" else None for kind, text in outcomes(model)]


ALL_FUSED = ["silu", *["relu", "sum+relu"] * 2]

FORWARDS = {
    "relu": lambda m, y, x: m.act(m.bn(y)),
    "silu": lambda m, y, x: F.silu(m.bn(y)),
    "relu6": lambda m, y, x: nn.ReLU6(inplace=True)(m.bn(y)),
    "hardswish": lambda m, y, x: F.hardswish(m.bn(y)),
    "gelu": lambda m, y, x: F.gelu(m.bn(y)),
    "leaky_relu": lambda m, y, x: F.leaky_relu_(m.bn(y), 0.2),
    "sum": lambda m, y, x: F.silu(x + m.bn(y)),
    "sum+relu": lambda m, y, x: m.bn(y).add_(x).relu_(),
}


@RECOMPUTE
@pytest.mark.parametrize("training", [True, False], ids=["train", "eval"])
def test_forwards_as_people_write_them(device, recompute, training):
    for name, rest in FORWARDS.items():
        torchs = Written(lambda m, y, x, rest=rest: m.last(rest(m, y, x))).double().train(training)
        torchs.bn.weight.data *= 4  # to reach every kink
        input, (model, torchs) = images(device=device), pair(torchs.to(device), recompute)
        for _ in ("first call", "later call"):
            assert_same(step(model, input), step(torchs, input))
            assert fusions(model)[0] == name


@RECOMPUTE
@pytest.mark.parametrize("norm", [nn.BatchNorm2d, ddpnorm.FrozenBatchNorm2d, ddpnorm.SyncBatchNorm])
@EITHER_CALL
def test_each_kind_of_layer(device, recompute, norm):
    input, (model, plain) = images(device=device), pair(network(norm).to(device), recompute)
    assert_same(step(model, input), step(plain, input))
    assert fusions(model) == ALL_FUSED
    with torch.inference_mode():
        assert_same(model.eval()(input), plain.eval()(input))
    assert fusions(model) == ALL_FUSED


def test_a_layer_that_is_twice_in_a_sequential():
    norm, relu = randomize(nn.BatchNorm2d(3)), nn.ReLU()
    model, torchs = pair(nn.Sequential(norm, nn.Tanh(), norm, relu, norm, relu, norm).double())
    input = images()
    assert_same(step(model, input), step(torchs, input))


def batches_kept(model, input):
    """Return how many tensors of the batch's size a forward leaves alive, with its output."""
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        output = model(input)
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    return round(sum(event.nbytes() for event in events) / output.nbytes)


@EITHER_CALL
def test_memory():
    input, torchs = images(size=32), network()
    kept = [batches_kept(m, input) for m in (torchs, pair(torchs)[0], pair(torchs, True)[0])]
    assert kept == [12, 11, 6]  # SiLU's input goes, and then all but the five norms' inputs


@backends.on(backends.ALL)
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("layout", [torch.clone, channels_last], ids=["planar", "channels_last"])
def test_a_recomputed_output_has_the_same_bits_and_updates_nothing(device, dtype, layout):
    for rest in FORWARDS.values():
        first = []

        def scaled(m, y, x, rest=rest, first=first):
            output = rest(m, y, x.clone())
            first.extend([output.detach().clone(), weakref.ref(output.untyped_storage())])
            return output * x

        model = ddpnorm.fuse(Written(scaled).to(device, dtype), recompute=True)
        output = model(layout(images(size=19).to(device, dtype)))
        state = copy.deepcopy(model.state_dict())
        assert (first[1]() is None) == (rest is not FORWARDS["sum"])
        assert_identical(output.grad_fn._saved_self, first[0])
        assert_identical(model.state_dict(), state)


@EITHER_CALL
def test_a_write_to_what_a_recomputation_needs_raises():
    def rest(m, y, x):
        residual = x * 2
        output = m.last(F.relu(m.bn(y) + residual))
        residual.zero_()
        return output

    model, torchs = pair(Written(rest).double())
    input = images()
    assert_same(step(model, input), step(torchs, input))
    with pytest.raises(RuntimeError, match=r"modified by an inplace operation.*recompute"):
        step(ddpnorm.fuse(model, recompute=True), input)


@EITHER_CALL
def test_an_argument_or_a_state_may_be_written_after_it_was_a_residual():
    def rest(m, y, x):
        hidden = m.last(m.bn(m.conv(x * 2)).add_(x).relu_())
        return m.last(m.other(hidden).add_(m.state).relu_())

    def call(model, x):
        model.state = torch.ones_like(x)
        output = model(argument := x.clone())
        argument.data.zero_()
        model.state.data.zero_()
        return output

    input, models = images(), pair(Written(rest).double(), True)
    assert_same(*(step(model, input, functools.partial(call, model)) for model in models))


def written_after_use(m, y, x):
    hidden = F.silu(m.bn(y))
    output = m.last(hidden)
    hidden.mul_(2)
    return output


@RECOMPUTE
@EITHER_CALL
def test_a_write_to_a_saved_output_raises_as_in_torch(recompute):
    for model in pair(Written(written_after_use).double(), recompute):
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            step(model, images())


def clamp_data(m, y, x):
    hidden = F.silu(m.bn(y))
    hidden.data.clamp_(max=0.5)
    return m.last(hidden)


def replace_data(m, y, x):
    hidden = F.silu(m.bn(y))
    hidden.data = hidden.data.sign()
    return m.last(hidden)


def change_weight_first(m, y, x):
    hidden = m.bn(y)
    m.bn.bias.data += 1
    output = m.last(hidden.tanh())
    m.bn.bias.data -= 1
    return output


def dlpack(m, y, x):
    hidden = m.bn(y)
    return hidden * torch.from_dlpack(hidden.detach()).mean()


def checkpoint_the_layer_and_its_activation(m, y, x):
    return checkpoint(lambda y: m.last(m.act(m.bn(y))), y, use_reentrant=False)


def reentrant_after_the_layer(m, y, x):
    return checkpoint(lambda y: m.other(m.act(y)).relu_(), m.bn(y), use_reentrant=True)


class Tagged(torch.Tensor):
    pass


def write_through_a_subclass(m, y, x):
    hidden = m.bn(y)
    hidden.as_subclass(Tagged).mul_(2)
    return m.last(hidden.relu())


def detach_after_it_is_saved(m, y, x):
    hidden = m.bn(y)
    return Square.apply(hidden) + hidden.detach_()


def offload_a_later_use(m, y, x):
    hidden = m.bn(y).relu()
    with torch.autograd.graph.save_on_cpu():
        return m.last(hidden)


def transform_after_an_activation(m, y, x):
    hidden = m.bn(y)
    return hidden.relu() * torch.vmap(torch.sin)(hidden)


def capture_in_a_transform(m, y, x):
    hidden = m.bn(y)
    return torch.func.grad(lambda x: (x * hidden).sin().sum())(x)


def write_the_residual_unseen(m, y, x):
    residual = x * 2
    output = m.last(m.bn(y).add_(residual).relu_())
    residual.data.neg_()
    return m.other(output).relu() + residual


def write_an_output_unseen_before_it_is_a_residual(m, y, x):
    hidden = F.silu(m.bn(y))
    hidden.data.neg_()
    return m.other(y).add_(hidden).relu_() + m.last(hidden)


def penalty_inside(m, y, x):
    hidden = m.bn(y)
    output = m.last(F.silu(hidden))
    return output + torch.autograd.grad(output.sum(), hidden, create_graph=True)[0]


@EITHER_CALL
@RECOMPUTE
@pytest.mark.parametrize(
    "rest",
    [
        *(clamp_data, replace_data, change_weight_first, dlpack, penalty_inside),
        *(checkpoint_the_layer_and_its_activation, reentrant_after_the_layer),
        *(write_through_a_subclass, detach_after_it_is_saved, offload_a_later_use),
        *(transform_after_an_activation, capture_in_a_transform, write_the_residual_unseen),
        write_an_output_unseen_before_it_is_a_residual,
        lambda m, y, x: torch.vmap(torch.relu)(m.bn(y)),
        lambda m, y, x: copy.deepcopy(m.bn(y).detach()) * torch.stack([m.other(y), x]).sum(0),
        lambda m, y, x: m.bn(y.transpose(2, 3)).relu() + m.other(y).float(),
    ],
    ids=lambda rest: rest.__name__,
)
def test_unusual_forwards(recompute, rest):
    model, torchs = pair(Written(rest).double(), recompute)
    input = images()
    assert_same(step(model, input)[:3], step(torchs, input)[:3])


@EITHER_CALL
def test_an_input_that_is_not_torchs_to_move_keeps_its_memory():
    def rest(m, y, x):
        view, address = y.numpy(), x.data_ptr()
        first, second = m.bn(y), m.other(x)
        view += 1
        x += 1
        assert x.data_ptr() == address and view.ctypes.data == y.data_ptr()
        return first.relu() + second.relu()

    input = images().detach()
    with torch.no_grad():
        assert_same(*(model(input.clone()) for model in pair(Written(rest).double())))


def test_record_stream_reaches_the_allocator():
    """Torch's CUDA kernel ignores a copy-on-write storage. A kernel for the CPU looks for one."""
    stream, seen = torch.Stream(stream_id=3, device_index=0, device_type=1), []

    def record(tensor):
        assert is_copy_on_write(tensor)
        tensor[1:].record_stream(stream)

    def rest(m, y, x):
        hidden = m.bn(y)
        record(y)
        record(hidden := hidden.relu())
        first = weakref.ref(hidden.untyped_storage())
        return m.last(hidden), first

    model = ddpnorm.fuse(Written(rest).double(), recompute=True)
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("record_stream", lambda t, s: seen.append((is_copy_on_write(t), s)), "CPU")
        _, first = model(images())
    assert seen == [(False, stream)] * 2
    assert first() is None  # it is recomputed all the same


@RECOMPUTE
@pytest.mark.parametrize("reentrant", [False, True])
@EITHER_CALL
def test_checkpoints(recompute, reentrant):
    input = images()
    for call in (
        lambda m, x: checkpoint(m, x, use_reentrant=reentrant),
        lambda m, x: checkpoint_sequential(m, 3, x, use_reentrant=reentrant),
        lambda m, x: checkpoint(m[3:], m[:3](x), use_reentrant=reentrant),
    ):
        model, torchs = pair(network(), recompute)
        assert_same(step(model, input, lambda x: call(model, x)), step(torchs, input))  # noqa: B023
        assert fusions(model)[1:] == ALL_FUSED[1:]


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("watch", ["hooks", "dispatch mode", "function mode"])
@EITHER_CALL
def test_a_checkpoint_whose_first_run_alone_is_watched(reentrant, watch):
    model, torchs = pair(network())

    def call(x):
        if watch != "hooks":
            with FlopCounterMode(display=False) if "dispatch" in watch else torch.device("cpu"):
                return checkpoint(model, x, use_reentrant=reentrant)
        handles = [m.register_forward_hook(lambda *_: None) for m in (model[2], model[3].act)]
        output = checkpoint(model, x, use_reentrant=reentrant)
        for handle in handles:
            handle.remove()
        return output

    input = images()
    assert_same(step(model, input, call), step(torchs, input))


@RECOMPUTE
@EITHER_CALL
def test_autocast(device, recompute):
    input, exact = images(16, device), network().to(device)
    results = []
    for model in pair(copy.deepcopy(exact).float(), recompute):
        call = torch.autocast(device.type, torch.bfloat16)(model)
        output, _, grads, _ = step(model, input.float(), call)
        assert output.dtype == torch.bfloat16
        results.append((output, torch.cat([grad.flatten() for grad in grads])))
    output, _, grads, _ = step(exact, input)
    for ours, torchs, wanted in zip(
        *results, (output, torch.cat([g.flatten() for g in grads])), strict=True
    ):
        assert error(ours, wanted) <= 2 * error(torchs, wanted)


@EITHER_CALL
def test_hooks_get_plain_tensors_and_cost_only_their_own_layers():
    model, seen = ddpnorm.fuse(network()), []
    model[3].act.register_forward_pre_hook(lambda _, args: seen.extend(map(type, args)))
    model[4].other.register_forward_hook(lambda *call: seen.append(type(call[2])))
    step(model, images())
    assert seen == [torch.Tensor] * 2
    assert fusions(model) == ["silu", None, "sum+relu", "relu", None]
    assert all("hook" in why for kind, why in outcomes(model) if kind == "unfused")
    assert len(model[3].act._forward_pre_hooks) == 1

    seen.clear()
    hook = nn.modules.module.register_module_forward_hook
    with hook(lambda _, args, output: seen.extend(map(type, (*args, output)))):
        model(images())
    assert set(seen) == {torch.Tensor} and not any(fusions(model))


@RECOMPUTE
@EITHER_CALL
def test_under_a_profiler_that_records_shapes(recompute):
    model, torchs = pair(network(), recompute)
    unusual = pair(
        Written(lambda m, y, x: Halve.apply(m.bn(y)).add_(x).relu_()).double(), recompute
    )
    input = images()
    with torch.autograd.profiler.profile(record_shapes=True) as profile:
        assert_same(step(model, input), step(torchs, input))
        assert_same(*(step(each, input) for each in unusual))
    assert fusions(model) == ALL_FUSED
    assert "ddpnorm::batch_norm_output" in {event.name for event in profile.function_events}


def test_it_says_why_a_layer_was_not_fused():
    model = ddpnorm.fuse(Written(lambda m, y, x: m.bn(y).tanh()).double())
    model(images())
    assert outcomes(model) == [
        ("unfused", "its output went to tanh"),
        ("unfused", "it has not run, or only in a compiler"),
    ]
    assert type(model.bn(images())) is torch.Tensor
    assert "apart from its parent" in repr(model.bn)


@RECOMPUTE
def test_a_layer_that_keeps_going_unfused_is_seldom_deferred(recompute):
    def rest(m, y, x):
        hidden = m.bn(y)
        if type(hidden) is not torch.Tensor:
            deferred.append(call)
        return m.last(hidden.relu() if call > 40 else hidden)

    deferred, kept = [], set()
    input, (model, torchs) = images(size=32), pair(Written(rest).double(), recompute)
    for call in range(67):
        if call < 4:
            kept.add(batches_kept(model, input))
            torchs(input)
        else:
            assert_same(step(model, input), step(torchs, input))
        assert outcomes(model)[0][1] == ("relu" if call >= 64 else "its output went to conv2d")
    assert deferred == [0, 1, 32, 64, 65, 66]
    assert kept == {2 if recompute else 3}


@pytest.mark.parametrize("kind", [KeyboardInterrupt, ValueError])
@EITHER_CALL
def test_an_error_in_the_forward_leaves_nothing_behind(kind):
    def fail(m, y, x):
        m.kept = m.bn(y)
        raise kind

    failing = ddpnorm.fuse(nn.Sequential(Written(fail)).double())
    for module in (failing, failing[0].act):
        module.register_forward_hook(lambda *_: None)
    with pytest.raises(kind):
        failing(images())
    other = ddpnorm.fuse(nn.Sequential(nn.BatchNorm2d(3)).double())
    assert type(other(images())) is type(failing[0].kept) is torch.Tensor
    assert len(failing[0].act._forward_hooks) == 1


@RECOMPUTE
@EITHER_CALL
def test_a_step_needs_no_garbage_collector(recompute):
    model, storages = ddpnorm.fuse(network(), recompute=recompute), []
    for block in model[3:5]:
        block.conv.register_forward_hook(
            lambda *call: storages.append(weakref.ref(call[2].untyped_storage()))
        )
    gc.disable()
    try:
        model(images())
        step(model, images())
        assert [storage() for storage in storages] == [None] * 4
    finally:
        gc.enable()


def test_threads_share_a_model_and_an_input():
    model, torchs = (m.eval() for m in pair(network(), recompute=True))
    input, start = images(), threading.Barrier(4)

    def run(module):
        start.wait()
        return [torch.autograd.grad(module(input).sum(), input) for _ in range(20)]

    with ThreadPoolExecutor(4) as pool:
        *actual, expected = pool.map(run, [model, model, model, torchs])
    assert_same(actual, [expected] * 3)


def test_copies_pickles_and_revert():
    (model, torchs), input = pair(network(), recompute=True), images()
    assert list(model.state_dict()) == list(torchs.state_dict())
    assert all(map(isinstance, model.modules(), map(type, torchs.modules())))
    assert type(model) is nn.Sequential and type(model[3]) is Written
    model(input), torchs(input)
    for clone in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_same(step(clone, input), step(copy.deepcopy(torchs), input))
        assert fusions(clone) == ALL_FUSED and "recompute=True" in repr(clone)

    assert "recompute" not in repr(ddpnorm.fuse(model))
    assert repr(ddpnorm.revert(model)) == repr(torchs)
    assert b"ddpnorm" not in pickle.dumps(model)


def test_bad_arguments():
    with pytest.raises(TypeError, match="recompute"):
        ddpnorm.fuse(network(), recompute="no")
    with pytest.raises(TypeError, match="Module"):
        ddpnorm.fuse([nn.BatchNorm2d(3)])


@pytest.mark.compiler
def test_compilers_and_exporters_see_the_unfused_model():
    def graphs(model):
        found = []

        def backend(graph, _):
            found.append(sum(node.op.startswith("call") for node in graph.graph.nodes))
            return graph

        torch.compiler.reset()
        results = step(model, input, torch.compile(model, backend=backend, fullgraph=True))
        exported = torch.export.export(model.eval(), (input,), strict=False).graph
        for graph in (exported, torch.fx.symbolic_trace(model).graph):
            found.append([str(node.target) for node in graph.nodes])
        if hasattr(torch.jit, "trace"):
            traced = torch.jit.trace(model, input, check_trace=False).inlined_graph
            found.append([node.kind() for node in traced.nodes()])
        return results, found

    input, (model, plain) = images(), pair(ddpnorm.convert(network()), recompute=True)
    actual, expected = graphs(model), graphs(plain)
    assert_same(actual[0], expected[0])
    assert actual[1] == expected[1]


def with_a_break(m, y, x):
    hidden = m.bn(y)
    torch._dynamo.graph_break()
    return m.last(hidden.relu())


@pytest.mark.compiler
@RECOMPUTE
def test_compiled_and_uncompiled_parts(recompute):
    torch.compiler.reset()
    swish = torch.compile(lambda x: x * x.sigmoid(), backend="aot_eager", fullgraph=True)
    parts = [with_a_break, basic_block, lambda m, y, x: m.bn(y), basic_block]
    parts += [lambda m, y, x: swish(m.bn(y))] * 10
    model, torchs = pair(nn.Sequential(*map(Written, parts)).double(), recompute)
    model[0].compile(backend="aot_eager")
    model[3] = torch.compile(model[3], backend="aot_eager")
    input = images()
    for steps in range(4):
        with torch.compiler.set_stance("fail_on_recompile" if steps > 1 else "default"):
            assert_same(step(model, input)[:3], step(torchs, input)[:3])


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU is visible")
def test_side_streams():
    def on_a_side_stream(call):
        side.wait_stream(torch.cuda.default_stream())
        with torch.cuda.stream(side):
            output = call()
        torch.cuda.default_stream().wait_stream(side)
        return output

    def rest(m, y, x):
        first = m.bn(y)
        return on_a_side_stream(lambda: first.relu() * m.other(y).relu())

    side, input = torch.cuda.Stream(), images(device="cuda")
    model, torchs = pair(Written(rest).double().cuda(), recompute=True)
    assert_same(step(model, input), step(torchs, input))
    assert fusions(model) == [None, None]
