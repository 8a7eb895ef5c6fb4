"""torch.compile(fullgraph=True) gives eager's numbers."""

import functools

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import ddpnorm

from ..ranks import run_ranks
from ..support import assert_same, gradients, images, randomize, small_network

pytestmark = pytest.mark.compiler

COMPILERS = pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def network():
    model = small_network()
    model[1].momentum = None
    return model


def history(model, call, modes=(True, True), sizes=(4, 4)):
    """Each step makes two forwards before its backward."""
    torch.manual_seed(2)
    results = []
    for training, size in zip(modes, sizes, strict=True):
        model.train(training).zero_grad()
        inputs = [images(size, size=size + 1) for _ in range(2)]
        loss = sum(call(input).sin().sum() for input in inputs)
        loss.backward()
        buffers = [buffer.clone() for buffer in model.buffers()]
        results.append((loss, [input.grad for input in inputs], gradients(model), buffers))
    return results


def assert_eager(make, wrap, eager=lambda model: model, **options):
    model, twin = make(), make()
    assert_same(history(model, wrap(model), **options), history(twin, eager(twin), **options))


@COMPILERS
def test_training_and_eval(compiler):
    wrap = functools.partial(torch.compile, fullgraph=True, backend=compiler)
    assert_eager(network, wrap, modes=(True, False, True), sizes=(4, 4, 4))


@COMPILERS
def test_dynamic_shapes(compiler):
    wrap = functools.partial(torch.compile, fullgraph=True, backend=compiler, dynamic=True)

    def without_convolutions():  # Inductor fixes their spatial size
        model = network()
        model[0] = nn.Identity()
        model[1] = ddpnorm.BatchNorm2d(3, momentum=None).double()
        model[3] = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 2).double())
        ddpnorm.spectral_norm(model[3][2])
        return model

    with torch._dynamo.config.patch(error_on_recompile=True):
        assert_eager(without_convolutions, wrap, sizes=(6, 8))


@COMPILERS
def test_one_layer_twice_in_a_graph(compiler):
    def twice(model):
        return lambda input: model(model(input))

    assert_eager(
        network, lambda m: torch.compile(twice(m), fullgraph=True, backend=compiler), twice
    )


@COMPILERS
def test_an_eval_backward_after_a_training_forward(compiler):
    model, twin, input = network(), network(), images()
    for module, call in (
        (model, torch.compile(model, fullgraph=True, backend=compiler)),
        (twin, twin),
    ):
        module.eval()
        output = call(input)
        module.train()(input * 2)
        output.sin().sum().backward()
    assert_same(gradients(model), gradients(twin))


@COMPILERS
@pytest.mark.parametrize("reentrant", [False, True], ids=["hooks", "reentrant"])
def test_a_checkpoint_outside(compiler, reentrant):
    def wrap(model):
        compiled = torch.compile(model, fullgraph=True, backend=compiler)
        return functools.partial(checkpoint, compiled, use_reentrant=reentrant)

    assert_eager(network, wrap)


@pytest.mark.parametrize(
    ("compiler", "reentrant"), [("aot_eager", False), ("aot_eager", True), ("inductor", False)]
)
def test_a_checkpoint_inside(compiler, reentrant):
    def wrap(model):
        def call(input):
            return checkpoint(model, input, use_reentrant=reentrant)

        return torch.compile(call, fullgraph=True, backend=compiler)

    def parametrized():
        model = small_network([ddpnorm.parametrizations.spectral_norm] * 2)
        model[1].momentum = None
        return model

    assert_eager(parametrized, wrap)


def test_a_hook_in_a_checkpoint_inside_breaks_the_graph_and_stays_exact():
    """Dynamo lets nothing in a checkpoint set an attribute, and the hook must set `weight`."""

    def wrap(model, fullgraph=False):
        def call(input):
            return checkpoint(model, input, use_reentrant=False)

        return torch.compile(call, fullgraph=fullgraph, backend="aot_eager")

    with pytest.raises(torch._dynamo.exc.Unsupported, match="Mutating a variable"):
        wrap(network(), fullgraph=True)(images())
    assert_eager(network, wrap)


def test_a_mode_switch_before_a_compiled_recomputation_is_refused():
    model = network()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    output = checkpoint(compiled, images(), use_reentrant=True)
    model.eval()
    with pytest.raises(RuntimeError, match=r"train\(\) or eval\(\) was called"):
        output.sum().backward()


class Variants(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(1)
        self.masked = randomize(ddpnorm.BatchNorm2d(3))
        self.fused = randomize(ddpnorm.BatchNormAct2d(3, activation="silu"))
        self.conditional = ddpnorm.ConditionalBatchNorm2d(3, 3)
        self.frozen = randomize(ddpnorm.FrozenBatchNorm2d(3))
        self.conv = ddpnorm.spectral_norm(
            nn.Conv2d(3, 3, 3), input_size=(5, 5), target=0.5, clip=True
        )
        self.double()

    def forward(self, input):
        hidden = self.fused(self.masked(input, input[:, 0] > -1), input)
        return self.conv(self.frozen(self.conditional(hidden, input.mean((2, 3)))))


@COMPILERS
def test_variants(compiler):
    wrap = functools.partial(torch.compile, fullgraph=True, backend=compiler)
    assert_eager(Variants, wrap, modes=(True, False))


def test_inductor_keeps_an_overflow_out_of_the_statistics_and_in_the_output():
    layer, input = ddpnorm.BatchNorm1d(2), torch.randn(8, 2) * torch.tensor([1, 1e25])
    with torch.no_grad():
        output = torch.compile(layer, fullgraph=True)(input)
    assert output.isfinite().any(0).tolist() == [True, False]
    assert layer.running_var.tolist() == [pytest.approx(0.9 + 0.1 * input[:, 0].var()), 1]


def test_the_eager_backend_is_exact_in_a_checkpoint_and_under_a_penalty():
    def penalized(call):
        def loss(input):
            (slope,) = torch.autograd.grad(call(input).sin().sum(), input, create_graph=True)
            return slope

        return loss

    def parametrized():
        return small_network([ddpnorm.parametrizations.spectral_norm] * 2)

    compile = functools.partial(torch.compile, fullgraph=True, backend="eager")
    assert_eager(parametrized, lambda model: penalized(compile(model)), penalized)
    assert_eager(parametrized, lambda m: compile(lambda x: checkpoint(m, x, use_reentrant=False)))


def test_a_frozen_extractor_in_a_checkpoint_inside():
    def extracting(model):
        def block(input):
            with torch.no_grad():
                features = model[:2](input)
            return model[2:](features) * input

        return block

    def wrap(model):
        block = extracting(model)
        return torch.compile(
            lambda x: checkpoint(block, x, use_reentrant=False), backend="aot_eager"
        )

    def make():
        return small_network([ddpnorm.parametrizations.spectral_norm] * 2)

    assert_eager(make, wrap, extracting, modes=(False, False))


def test_one_compiled_model_in_and_out_of_checkpoints():
    def wrap(model):
        compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
        return lambda input: checkpoint(compiled, compiled(input), use_reentrant=False)

    assert_eager(network, wrap, lambda model: nn.Sequential(model, model))


def test_a_transform_inside():
    layer, input = ddpnorm.BatchNorm2d(3, track_running_stats=False).double(), images().detach()
    per_sample = torch.func.vmap(torch.func.grad(lambda x: layer(x[None]).sin().sum()))
    compiled = torch.compile(per_sample, fullgraph=True, backend="aot_eager")
    assert_same(compiled(input), per_sample(input))


def test_layers_of_one_kind_share_a_graph():
    blocks = [nn.Sequential(nn.Linear(3, 3), ddpnorm.BatchNorm1d(3)) for _ in range(3)]
    call = torch.compile(lambda block, x: block(x), fullgraph=True, backend="aot_eager")
    with torch._dynamo.config.patch(error_on_recompile=True):
        for block in blocks:
            call(block, torch.randn(4, 3))
    assert [block[1].num_batches_tracked for block in blocks] == [1, 1, 1]


def _compiled_under_ddp(rank, compiler, wrapper):
    results = []
    for compiled in (True, False):
        model = ddpnorm.convert(network(), sync=True)
        call = wrapper(
            torch.compile(model, fullgraph=True, backend=compiler) if compiled else model
        )
        results.append(history(model, lambda input, call=call: call(input * (1 + rank))))
    return results


@pytest.mark.parametrize(
    ("compiler", "wrapper"),
    [
        ("aot_eager", ddpnorm.DistributedDataParallel),
        ("inductor", nn.parallel.DistributedDataParallel),
    ],
)
def test_ddp_with_synchronized_layers(compiler, wrapper):
    for compiled, eager in run_ranks(2, _compiled_under_ddp, compiler, wrapper, group_timeout=300):
        assert_same(compiled, eager)


def test_the_registered_operators_pass_opcheck():
    buffers = [torch.randn(3), torch.tensor(2)]
    torch.library.opcheck(torch.ops.ddpnorm.read.default, (torch.empty(1), buffers, 2, False))
    torch.library.opcheck(torch.ops.ddpnorm.write.default, (buffers[0], torch.randn(3)))


@pytest.mark.parametrize("compiled_run", [0, 1], ids=["first_run", "recomputation"])
@pytest.mark.parametrize("protected", [False, True], ids=["layers", "protected"])
def test_a_reentrant_checkpoint_may_be_compiled_in_one_run_only(compiled_run, protected):
    def wrap(model):
        compiled = torch.compile(model, fullgraph=True, backend="aot_eager")

        def block(input):  # only the recomputation has grad enabled
            return (compiled if torch.is_grad_enabled() == compiled_run else model)(input)

        return functools.partial(checkpoint, block, use_reentrant=True)

    def make():
        torch.manual_seed(0)
        return ddpnorm.protect(Drifting().double()) if protected else network()

    assert_eager(make, wrap, modes=(True, False))


class Drifting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("unused", None)
        self.register_buffer("scale", torch.ones(()))

    def forward(self, input):
        output = (input * self.scale.clone()).sin()
        self.scale.add_(input.detach().square().mean())
        return output
