"""What protect() must leave alone, and what it must catch, beyond what random programs reach."""

import abc
import copy
import gc
import mmap
import pickle
import random
import threading
import warnings
import weakref
from functools import partial

import pytest
import torch
import torch.ao.quantization as quantization
from torch import nn
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

import ddpnorm

from ..ranks import run_ranks
from ..support import assert_identical, assert_same, gradients
from .hand_written import Opaque

kept = partial(checkpoint, use_reentrant=False)
EACH_KIND = pytest.mark.parametrize(
    "through", [kept, partial(checkpoint, use_reentrant=True)], ids=["kept", "reentrant"]
)


def plainly(function, *args):
    return function(*args)


def module(forward, **members):
    """An instance of a class of its own, with tensors as buffers."""
    made = type("Layer", (nn.Module,), {"forward": forward})()
    for name, value in members.items():
        if value is None or type(value) is torch.Tensor:
            made.register_buffer(name, value)
        else:
            setattr(made, name, value)
    return made


def ones(*shape):
    return torch.ones(shape or 4, dtype=torch.float64)


def linear():
    return nn.Linear(4, 4, dtype=torch.float64)


def batch(seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(6, 4, dtype=torch.float64, generator=generator).requires_grad_()


def trained(model, call):
    results = []
    for step in range(3):
        input = batch(step)
        output = call(model, input)
        output.sin().sum().backward()
        results += [output, input.grad]
    return results, [p.grad for p in model.parameters()], model.state_dict()


def assert_as_unprotected(make, call=plainly, run=trained, change=lambda model: model):
    """The truth has neither protect() nor a checkpoint."""
    results = []
    for is_ours in (True, False):
        torch.manual_seed(0)
        model = change(ddpnorm.protect(make())) if is_ours else make()
        results.append(run(model, call if is_ours else plainly))
    assert_same(*results)


def drift(self, x):
    output = (x * self.scale.clone()).sin()
    self.scale.add_(x.detach().mean(0) / 4)
    return output


def drifting():
    return module(drift, scale=ones())


def held_bytes(work):
    gc.collect()
    gc.disable()  # so that what only a cycle holds always counts
    try:
        with torch.autograd.profiler.profile(profile_memory=True) as profile:
            held = work()
    finally:
        gc.enable()
    events = profile.kineto_results.events()
    return sum(event.nbytes() for event in events if event.name() == "[memory]"), held


# Outside a checkpoint


def test_a_read_only_table(tmp_path):
    (tmp_path / "table").write_bytes(bytes(32))
    with (tmp_path / "table").open("rb") as file, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch warns of such a tensor
        memory = mmap.mmap(file.fileno(), 32, access=mmap.ACCESS_READ)
        table = torch.frombuffer(memory, dtype=torch.float64)
    model = ddpnorm.protect(module(lambda self, x: x * (self.table + 1) * self.table, table=table))
    for call in (plainly, kept):
        with ddpnorm.fork_state(model):
            assert not trained(model, call)[0][0].any()


def test_state_made_in_inference_mode():
    def forward(self, x):
        if self.table is None:
            self.table = torch.arange(4.0)
        return (x + self.table).sin()

    def run(model, call):
        with torch.inference_mode():
            model(batch())
        return trained(model, call)

    assert_as_unprotected(lambda: module(forward, table=None), kept, run)


def test_two_threads_at_once():
    barrier = threading.Barrier(2, timeout=30)

    def forward(self, x):
        barrier.wait()
        self.calls[len(x)] += 1
        barrier.wait()
        return x

    model = ddpnorm.protect(module(forward, calls=torch.zeros(2)))
    thread = threading.Thread(target=model, args=[ones(0)])
    thread.start()
    model(ones(1))
    thread.join()
    assert model.calls.tolist() == [1, 1]


def test_recursion_and_a_transform_inside():
    def forward(self, x, depth=1):
        y = torch.func.grad(lambda z: (z * self.scale).sin().sum())(x)
        self.scale = self.scale + 1
        return self(y, depth - 1) if depth else y

    assert_as_unprotected(lambda: module(forward, scale=ones()))


class CountsItsGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, total):
        ctx.save_for_backward(total)
        return x.sin() + total

    @staticmethod
    def backward(ctx, grad):
        ctx.saved_tensors[0].add_(grad.sum(0))
        return grad, None


def writes_in_a_function(self, x):
    return CountsItsGradient.apply(x, self.total)


def writes_in_a_hook(self, x):
    output = x.sin() + self.total
    if output.requires_grad:
        output.register_hook(lambda grad: grad + 0 * self.total.add_(grad.sum(0)))
    return output


@pytest.mark.parametrize("forward", [writes_in_a_function, writes_in_a_hook])
def test_a_write_in_the_backward(forward):
    assert_as_unprotected(lambda: module(forward, total=ones()))


@EACH_KIND
def test_such_a_write_after_a_recomputation_is_exact_or_raises(through):
    assert_as_unprotected(lambda: module(writes_in_a_hook, total=ones()), through)
    with pytest.raises(RuntimeError, match="Keep the module instead"):
        trained(ddpnorm.protect(module(writes_in_a_function, total=ones())), through)


@EACH_KIND
@pytest.mark.parametrize("rows", [1, 10_000])
@pytest.mark.parametrize("write", [lambda t: t.add_(1), lambda t: t.data.add_(1)])
def test_any_write_to_a_recomputations_copy_raises(through, rows, write):
    def forward(self, x):
        total = self.total
        if torch._C._current_graph_task_id() != -1:
            x.register_hook(lambda grad: [write(total), grad][1])
        return x.sin()

    model = ddpnorm.protect(module(forward, total=ones(rows, 4)))
    with pytest.raises(RuntimeError, match="Keep the module instead"):
        through(model, through(model, batch())).sum().backward()


def test_a_function_may_know_its_activation_by_identity():
    class Activation(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, activation):
            ctx.activation, ctx.is_positive = activation, x > 0
            return activation(x)

        @staticmethod
        def backward(ctx, grad):
            return grad * ctx.is_positive if ctx.activation is nn.functional.relu else grad, None

    assert_as_unprotected(lambda: module(lambda _, x: Activation.apply(x, nn.functional.relu) + 1))


def test_a_forward_that_raises_keeps_what_it_did():
    model = ddpnorm.protect(module(lambda self, x: drift(self, x)[99], scale=ones()))
    with pytest.raises(IndexError):
        model(batch())
    assert_same(model.scale, 1 + batch().mean(0) / 4)
    assert not torch.overrides.has_torch_function([model.scale])


def test_class_machinery_is_undisturbed():
    announced = []

    class Registering(abc.ABCMeta):
        def __init__(cls, *args):
            announced.append(cls)

    class Base(abc.ABC, nn.Module, metaclass=Registering):
        def __init_subclass__(cls):
            announced.append(cls)

    class Layer(Base):
        limit = 3

        def forward(self, x):
            return x

    before, model = list(announced), ddpnorm.protect(nn.Sequential(Layer(), linear()))
    assert announced == before and type(model[1]) is nn.Linear
    cls = type(model[0])
    assert isinstance(model[0], Base) and not isinstance(Layer(), cls) and cls.limit == 3
    assert (cls.__module__, cls.__qualname__) == (Layer.__module__, Layer.__qualname__)
    Layer.forward = lambda self, x: 2 * x
    assert model[0](1) == 2


def test_revert_leaves_no_hook_or_rule():
    model = nn.Sequential(nn.utils.weight_norm(linear()), quantization.MinMaxObserver())
    ddpnorm.protect(ddpnorm.protect(model), sync=True)
    assert pickle.dumps(model).count(b"note_hooked_call") == 1
    assert b"ddpnorm" not in pickle.dumps(ddpnorm.revert(model, sync=False))


def test_a_shallow_copy_runs_on_itself_and_a_module_is_freed_at_once():
    model = ddpnorm.protect(module(lambda self, x: x * self.gain, gain=2))
    other = copy.copy(model)
    other.gain = 3
    kept(model, batch()).sum().backward()
    assert (model(1), other(1)) == (2, 3)
    reference = weakref.ref(model)
    gc.disable()
    del model
    gc.enable()
    assert reference() is None


def recompiled(model):
    model.recompile()
    return model


@pytest.mark.parametrize(
    "then", [copy.deepcopy, recompiled, lambda m: pickle.loads(pickle.dumps(m))]
)
def test_a_graph_module_stays_protected(then):
    def make():
        graph = torch.fx.Graph()
        x = graph.placeholder("x")
        mean = graph.call_method("mean", (graph.call_method("detach", (x,)),))
        scale = graph.call_method("add_", (graph.get_attr("scale"), mean))
        product = graph.call_function(torch.mul, (x, scale))
        graph.output(graph.call_method("sin", (product,)))
        return torch.fx.GraphModule(drifting(), graph)

    assert_as_unprotected(make, kept, change=then)


def test_the_users_saved_tensor_hooks_still_run_and_torchs_check_still_raises():
    model, packed = ddpnorm.protect(module(lambda self, x: x * x * self.scale, scale=ones())), []
    input = batch()
    with torch.autograd.graph.saved_tensors_hooks(lambda t: packed.append(t) or t, lambda t: t):
        output = model(input)
    model.scale.zero_()
    output.sum().backward()
    assert len(packed) == 3
    assert_same(input.grad, 2 * input)

    hidden = batch() + 0
    output = model(hidden)
    hidden.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        output.sum().backward()


# With checkpoints


@EACH_KIND
def test_an_unprotected_caller_reads_what_the_call_left(through):
    def forward(self, x):
        self.loss = drift(self, x).square().mean()
        return x.sin()

    def call(through, model, x):
        return through(lambda x: model(x * model.scale.clone()) * model.loss, x)

    assert_as_unprotected(
        lambda: module(forward, scale=ones()),
        through,
        lambda model, through: trained(model, partial(call, through)),
    )


@EACH_KIND
def test_state_that_is_passed_to_a_checkpoint(through):
    def forward(self, x):
        output = self.through(lambda x, scale: (x * scale).sin(), x, self.scale)
        self.scale = self.scale.add_(1) if self.through is through else self.scale + 1
        return output

    def run(model, through):
        model.through = through
        return trained(model, plainly)

    assert_as_unprotected(lambda: module(forward, scale=ones()), through, run)


@EACH_KIND
def test_a_hook_on_one_of_torchs_layers(through):
    def make():
        def initialize(layer, args):
            layer.scale = args[0].detach().std()
            handle.remove()

        layer = linear()
        handle = layer.register_forward_pre_hook(initialize)
        layer.register_forward_hook(lambda layer, args, output: drift(layer, output))
        return nn.Sequential(layer)

    def drift(layer, x):
        layer.scale = layer.scale + 1
        return (x * layer.scale).sin()

    assert_as_unprotected(
        make, through, lambda model, through: trained(model, lambda m, x: through(m[0], x))
    )


@EACH_KIND
def test_lazy_modules(through):
    class Lazy(nn.LazyBatchNorm1d):
        cls_to_become = None

        def forward(self, x):
            self.running_var.add_(1)
            return (x * self.running_var.clone()).sin()

    def make():
        norms = nn.LazyBatchNorm1d(dtype=torch.float64), Lazy(dtype=torch.float64)
        return nn.Sequential(norms[0], drifting(), norms[1])

    assert_as_unprotected(make, through)


def test_a_sparse_buffer():
    def forward(self, x):
        return torch.sparse.mm(self.adjacency.mul_(2).clone(), x).sin()

    def run(model, through):
        with ddpnorm.fork_state(model):
            model(batch())
        return trained(model, through)[0], model.adjacency.to_dense()

    make = partial(module, forward)
    results = run(ddpnorm.protect(make(adjacency=ones(6).diag().to_sparse())), kept)
    assert_same(results[0], trained(make(adjacency=ones(6).diag().to_sparse()), plainly)[0])
    assert_same(results[1], 8 * ones(6).diag())


def test_a_reentrant_checkpoint_raises_if_it_cuts_a_gradient_through_state():
    def forward(self, x):
        self.hidden = (self.linear(x) + self.link(self.hidden)).tanh()
        return self.hidden

    def unrolled(model, through):
        [through(model, batch(step)) for step in range(3)][-1].sum().backward()
        return gradients(model)

    def make(link):
        return module(forward, linear=linear(), hidden=ones(), link=link)

    reentrant = partial(checkpoint, use_reentrant=True)
    assert_as_unprotected(partial(make, torch.sin), kept, unrolled)
    assert_as_unprotected(partial(make, torch.detach), reentrant, unrolled)
    with pytest.raises(RuntimeError, match=r"through Layer\.hidden"):
        model = ddpnorm.protect(make(torch.sin))
        sum(reentrant(model, batch(step)) for step in range(3)).sum().backward()


def test_an_opaque_checkpoint_of_code_that_is_no_method_is_exact_or_raises():
    def forward(self, x):
        self.calls += 1
        return self.through(lambda x: self.code(self, self.inner(x)), x)

    def make(code):
        return module(forward, scale=ones(), inner=drifting(), calls=0, code=code)

    def run(model, through):
        model.through = through
        return trained(model, plainly)

    assert_as_unprotected(partial(make, lambda self, x: x * self.scale), Opaque.apply, run)
    with pytest.raises(RuntimeError, match=r"uses Layer\.scale, which has changed"):
        run(ddpnorm.protect(make(drift)), Opaque.apply)


class KeepsItsFunctionLast(Opaque):
    @staticmethod
    def forward(ctx, function, input):
        output = function(input)
        ctx.function, ctx.input = function, input.detach()
        return output


def scratch(self, x):
    self.gain = 3
    return x * self.gain


@pytest.mark.parametrize("opaque", [Opaque.apply, KeepsItsFunctionLast.apply])
@pytest.mark.parametrize(
    ("name", "read", "change"),
    [
        ("gain", lambda self: self.gain, lambda self: setattr(self, "gain", self.gain + 1)),
        ("gain", lambda self: self.inner.gain, lambda self: self.inner(ones())),
        ("offset", lambda self: self.offset.clone(), lambda self: self.offset.data.add_(1)),
        ("draws", lambda self: self.draws.random(), lambda self: None),
        ("history", lambda self: len(self.history), lambda self: self.history.append(1)),
    ],
)
def test_an_opaque_checkpoint_that_only_reads_a_plain_attribute(opaque, name, read, change):
    def forward(self, x):
        output = self.through(lambda x: self.code(self, x).sin(), x).cos()
        change(self)
        return output

    def make(code):
        inner = module(lambda self, x: setattr(self, "gain", self.gain + 1), gain=2)
        model = module(forward, gain=2, inner=inner, history=[0], constant=5, code=code)
        model.offset, model.draws = ones(), random.Random(0)
        return model

    def run(model, through):
        model.through = through
        return trained(model, plainly)

    for code in (lambda self, x: x * self.constant, scratch):
        assert_as_unprotected(partial(make, code), opaque, run)
    model = ddpnorm.protect(make(lambda self, x: x * read(self)))
    with pytest.raises(RuntimeError, match=rf"uses Layer\.{name}, which has changed"):
        run(model, opaque)
    assert "__getattribute__" not in vars(type(model))


def test_a_checkpoint_that_starts_by_changing_a_list_is_exact_or_raises():
    def forward(self, x):
        def code(x=x):
            self.history.append(1)
            return (x * len(self.history)).sin()

        return self.through(code, *[x][: self.arguments])

    def run(model, through):
        model.through = through
        return trained(model, plainly), torch.tensor(model.history)

    assert_as_unprotected(lambda: module(forward, history=[], arguments=1), kept, run)
    with pytest.raises(RuntimeError, match=r"changes Layer\.history before"):
        run(ddpnorm.protect(module(forward, history=[], arguments=0)), kept)


def test_a_backward_that_repeats_nothing_may_call_a_module_without_buffers():
    class Adjoint(Opaque):
        @staticmethod
        def backward(ctx, grad):
            return None, sum(ctx.function(grad) for _ in range(3))

    model = ddpnorm.protect(module(lambda self, x: x * self.gain, gain=2))
    input = batch()
    Adjoint.apply(model, input).sum().backward()
    assert (input.grad == 6).all()


def quantized(engine, version):
    model = nn.Sequential(
        quantization.QuantStub(),
        nn.Conv2d(2, 4, 1, bias=False),
        nn.BatchNorm2d(4),
        nn.Conv2d(4, 2, 1),
    )
    model.qconfig = quantization.get_default_qat_qconfig(engine, version=version)
    return quantization.prepare_qat(quantization.fuse_modules_qat(model, [["1", "2"]]))


@pytest.mark.filterwarnings("ignore")  # torch's own, about its quantization
@pytest.mark.parametrize(("engine", "version"), [("fbgemm", 1), ("qnnpack", 1), ("fbgemm", 0)])
def test_quantization_aware_training(engine, version):
    torch.manual_seed(0)
    plain = quantized(engine, version)
    ours = ddpnorm.protect(copy.deepcopy(plain))
    for step in range(3):
        input = torch.randn(4, 2, 4, 4) * (1 + 4 * step)
        plain(input).sin().sum().backward()
        checkpoint_sequential(ours, 4, input, use_reentrant=False).sin().sum().backward()
    torch.testing.assert_close(gradients(ours), gradients(plain))
    assert [type(m) for m in ours][1:] == [type(m) for m in plain][1:]  # which convert() looks up


# Memory


@pytest.mark.parametrize("call", [plainly, kept], ids=["plain", "checkpoint"])
def test_pending_calls_share_one_copy_of_a_constant(call):
    mask = torch.rand(500, 500) < 0.5
    model = ddpnorm.protect(module(lambda self, x: x.masked_fill(self.mask, 0).sum(), mask=mask))
    input, expected = torch.ones(500, 500, requires_grad=True), 10.0 * ~mask
    size, losses = held_bytes(lambda: [call(model, input) for _ in range(10)])
    assert mask.nbytes <= size < 1.5 * mask.nbytes
    mask.data.logical_not_()  # which no version counter sees
    (sum(losses) + call(model, input)).backward()
    assert_identical(input.grad, expected + ~mask)


@pytest.mark.parametrize("call", [plainly, kept], ids=["plain", "checkpoint"])
def test_a_frozen_backbone_is_not_copied(call):
    backbone = nn.Linear(500, 500).requires_grad_(False)
    model = ddpnorm.protect(module(lambda self, x: self.backbone(x).sin(), backbone=backbone))
    input = torch.ones(1, 500, requires_grad=True)
    size, _ = held_bytes(lambda: [call(model, input) for _ in range(5)])
    assert size < backbone.weight.nbytes / 10


def test_a_frozen_parameter_that_is_written_from_outside_raises():
    model = ddpnorm.protect(nn.Sequential(linear().requires_grad_(False), nn.Tanh()))
    output = kept(model, batch())
    model[0].weight.mul_(2)
    with pytest.raises(RuntimeError, match="frozen parameter of shape"):
        output.sum().backward()


def doubles_its_scale(self, x):
    output = (x * self.scale).sin()
    self.write(self.scale)
    return output


def frozen_scale(write):
    return module(doubles_its_scale, write=write, scale=nn.Parameter(ones(), requires_grad=False))


def test_a_later_call_does_not_hide_a_write_from_outside():
    model = ddpnorm.protect(frozen_scale(lambda scale: None))
    output = kept(model, batch())
    model.scale.mul_(3)
    model.write = lambda scale: scale.mul_(2)
    kept(model, batch()).sum().backward()
    with pytest.raises(RuntimeError, match="frozen parameter of shape"):
        output.sum().backward()


def test_a_frozen_parameter_that_is_written_through_numpy():
    model, x = ddpnorm.protect(frozen_scale(lambda scale: scale.numpy().__imul__(2))), batch()
    kept(model, x).sum().backward()
    assert_same((x.grad, model.scale), (x.cos(), 2 * ones()))


# Compiled


@pytest.fixture
def compiled():
    torch.compiler.reset()
    return partial(torch.compile, backend="aot_eager")


def fills_once(self, x):
    if self.first is None:
        self.first = x.detach().mean(0)
    self.is_odd = not self.is_odd
    return drift(self, x + self.first) * (1 + self.is_odd)


def shares(self, x):
    self.part.add_(0.25)
    return self.inner(x) * self.scale.clone() * self.whole.clone()


def make_shared():
    inner, whole = drifting(), ones()
    return module(shares, scale=inner.scale, inner=inner, whole=whole, part=whole[:2])


def breaks_the_graph(self, x):
    return drift(self, x if self.scale.sum() > 4 else -x)


@pytest.mark.compiler
@pytest.mark.parametrize("call", [plainly, kept], ids=["plain", "checkpoint"])
@pytest.mark.parametrize(
    "make", [lambda: module(fills_once, scale=ones(), first=None, is_odd=False), make_shared]
)
def test_compiled_whole(compiled, make, call):
    assert_as_unprotected(make, lambda model, x: call(compiled(model, fullgraph=True), x))


@pytest.mark.compiler
@pytest.mark.parametrize("call", [plainly, kept, Opaque.apply], ids=["plain", "kept", "opaque"])
@pytest.mark.parametrize("forward", [drift, breaks_the_graph])
def test_compiled_twice_before_a_backward(compiled, forward, call):
    def make():
        return nn.Sequential(linear(), module(forward, scale=ones()), linear())

    def run(model, through):
        inner = compiled(model) if through is not plainly else model
        return trained(model, lambda _, x: through(inner, through(inner, x)))

    assert_as_unprotected(make, lambda *args: call(*args), run)


@pytest.mark.compiler
@pytest.mark.parametrize("is_frozen", [False, True])
def test_a_checkpoint_of_a_compiled_layer_inside(compiled, is_frozen):
    def make():
        forward = lambda self, x: self.through(lambda x: drift(self, self.linear(x)), x)  # noqa: E731
        return module(forward, scale=ones(), linear=linear().requires_grad_(not is_frozen))

    def run(model, through):
        model.through = through
        if through is kept:
            model.linear.compile(backend="aot_eager")
        return trained(model, plainly)

    assert_as_unprotected(make, kept, run)


@pytest.mark.compiler
def test_a_checkpoint_inside_a_compiled_function(compiled):
    assert_as_unprotected(drifting, lambda model, x: compiled(kept)(model, x))


# On several ranks


def _what_stays_local(rank):
    model = nn.Sequential(drifting(), quantization.MinMaxObserver(), nn.BatchNorm1d(4), drifting())
    ddpnorm.register_buffer_sync(model[3], "scale", "local")
    wrapper = ddpnorm.DistributedDataParallel(ddpnorm.protect(model.double(), sync=True))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        wrapper(batch(rank)).sum().backward()
        extremes = model[1].min_val.clone(), model[1].max_val.clone()
        wrapper(batch(rank)).sum().backward()
    (warning,) = caught
    assert "from its own data: 0.scale. " in str(warning.message)
    assert_same(extremes, tuple(torch.cat([batch(0), batch(1)]).sin().aminmax()))

    # Torch's wrapper broadcasts into the buffers before each forward.
    def forward(self, x):
        u = nn.functional.normalize(self.linear.weight.detach() @ self.u, dim=0)
        output = self.linear(x) * u * self.u
        self.u = u
        return output

    torch.manual_seed(0)
    plain = module(forward, linear=linear(), u=ones())
    ours = nn.parallel.DistributedDataParallel(ddpnorm.protect(copy.deepcopy(plain)))
    for model in (ours, plain):
        model(model(batch())).sum().backward()
    assert_same(gradients(ours.module), gradients(plain))


def test_sync_pools_observers_and_names_what_stays_local():
    run_ranks(2, _what_stays_local)
