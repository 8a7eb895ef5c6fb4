"""Sound programs keep their numbers, and get an all-clear that says what it rests on."""

import contextlib
import copy
import gc
import random
import warnings
import weakref
from functools import partial
from unittest import mock

import pytest
import torch
import torch._dynamo  # checkpoint imports it, which torch 2.6 fails to do under a default device
import torch.nn.functional as F
from torch import nn
from torch.distributed._composable import checkpoint as composable
from torch.utils import checkpoint as checkpoints

import ddpnorm
from ddpnorm.check.watcher import Watcher

from ..backends import ON_CPU_AND_GPU
from ..support import assert_identical, assert_same
from ..tools import test_protect_saved as saving
from ..tools.test_protect_state import module
from . import local_cases as cases
from .harness import assert_clean, seeded, watched
from .local_cases import data, kept, network, normed, plain, reentrant, train


def selective(function, input):
    policy = [torch.ops.aten.addmm.default]
    contexts = partial(checkpoints.create_selective_checkpoint_contexts, policy)
    return kept(function, input, context_fn=contexts)


def twice(function, input):
    output = kept(function, input)
    output.sum().backward(retain_graph=True)
    return output


def operators_that_save_scratch():
    attention, rnn = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), nn.LSTM(8, 8)
    bag, targets = nn.EmbeddingBag(5, 8), torch.ones(4, 3, dtype=torch.long)

    def loss(x):
        x = rnn.float()(attention.float()(x))[0] + bag.float()(targets)
        return F.ctc_loss(x.log_softmax(2), targets, [6, 3, 4, 5], [3, 1, 2, 1])

    for call in (kept, reentrant):
        call(loss, torch.randn(6, 4, 8).float().requires_grad_()).backward()
    return bag.weight.grad


def nondeterministic_kernels():
    """Each layer adds a new rounding error to those that it has been given."""
    noise = torch.Generator().manual_seed(0)

    class Noisy(nn.Linear):
        def forward(self, x):
            y = super().forward(x)
            errors = torch.randn(y.shape, generator=noise) * torch.finfo(y.dtype).eps
            return F.layer_norm((y * (1 + errors.to(y.dtype))).relu(), [64])

    model = nn.Sequential(*(Noisy(64, 64) for _ in range(12))).float()
    for call in (kept, reentrant):
        for is_narrow in (False, True):
            with torch.autocast("cpu", enabled=is_narrow):
                output = call(model, torch.randn(32, 64).float().requires_grad_())
            output.sum().backward()
    return model[0].weight.grad


def caches_and_records():
    class Cached(nn.Linear):
        table, calls = None, 0

        def forward(self, x):
            if self.table is None:
                self.table = torch.arange(4.0)
            self.calls, self.latest = self.calls + 1, x.detach()
            return super().forward(x * self.table).tanh()

    model = Cached(4, 4)
    return train(model, lambda: (kept(model, data()) * kept(model, data())).sum().backward())


def fixed_point():
    """The backward of an implicit layer calls it on other inputs than the forward did."""

    class Solve(torch.autograd.Function):
        @staticmethod
        def forward(ctx, layer, x):
            ctx.layer, ctx.x = layer, layer(layer(x))
            return ctx.x.clone()

        @staticmethod
        def backward(ctx, gradient):
            return None, gradient * ctx.layer(ctx.x)

    Solve.apply(nn.Linear(4, 4), x := data()).sum().backward()
    return x.grad


def copies_that_stay_or_follow_whole():
    model = normed()
    reference, other, key = copy.deepcopy(model).eval(), normed().eval(), copy.deepcopy(model)
    average = torch.optim.swa_utils.AveragedModel(model).eval()
    key.requires_grad_(False)

    def step():
        batch = data()
        with torch.no_grad():
            average.update_parameters(model)
            for mean, parameter in zip(key.parameters(), model.parameters(), strict=True):
                mean.lerp_(parameter, 0.01)
            targets = reference(batch) + other(batch) + key(batch) + average(batch)
        (model(batch) - targets).square().sum().backward()

    return train(model, step, steps=6)


def training_on_frozen_statistics():
    model, other = normed().eval(), normed()
    both = nn.ModuleList([model, other])
    return train(both, lambda: (model(batch := data()) + other(batch)).sum().backward())


def second_passes_that_leave_no_trace():
    model = normed()

    def step():
        batch, state = data(), copy.deepcopy(model.state_dict())
        with torch.no_grad():
            model(batch)
        model.load_state_dict(state)
        model(batch).sum().backward()
        with torch.no_grad():
            model(batch := data())
        with mock.patch.object(model[1], "momentum", 0.0):
            model(batch).sum().backward()

    return train(model, step)


def odd_buffers():
    class Odd(nn.Linear):
        def forward(self, x):
            return super().forward(x) + self.running_mean.real

    layer = Odd(4, 4)
    odd = {
        "max_std": torch.tensor(torch.inf),
        "running_mean": torch.ones(4, dtype=torch.complex128).conj(),
        "sparse_mean": torch.eye(4).to_sparse(),
        "meta_var": torch.ones(4, device="meta"),
        "narrow_std": torch.ones(4).to(torch.float8_e4m3fn),
        "empty_var": torch.ones(0),
        "mask_mean": torch.ones(1000, dtype=torch.bool),
        "absent_mean": None,
        "lazy_mean": nn.parameter.UninitializedBuffer(),
        "freed_var": torch.ones(10**6),
    }
    odd["freed_var"].untyped_storage().resize_(0)
    inner = nn.Tanh()
    for name, buffer in odd.items():
        inner.register_buffer(name, buffer)
    layer.register_buffer("running_mean", odd["running_mean"])
    model = nn.Sequential(layer, inner, nn.LazyBatchNorm1d(), nn.Tanh())
    with torch.inference_mode():
        inner(data())
    model(data())
    with torch.no_grad():
        model(data())
    kept(model[:2], data()).sum().backward()
    return layer.weight.grad


def another_default_device():
    model, batch = ddpnorm.convert(network()), torch.randn(200, 4)
    with torch.device("meta"):
        kept(model, batch).sum().backward()
    return model[3].weight.grad


def a_protected_layer_whose_recomputation_stops_early():
    class Late(cases.Scaled):
        def forward(self, x):
            output = x * self.scale
            self.scale.lerp_(x.detach().abs().mean(0), 0.5)
            return output

    layer = ddpnorm.protect(Late("buffer"))
    for call in (kept, reentrant):
        call(lambda x: layer(layer(x)), x := data()).sum().backward()
    return x.grad, layer.scale


def a_gradient_inside_a_checkpoint():
    model = ddpnorm.convert(network())

    def slope(x):
        return torch.autograd.grad(model(x).sum(), x, create_graph=True)[0].square()

    return train(model, lambda: kept(slope, data()).sum().backward())


def a_composable_checkpoint():
    model = nn.Sequential(nn.Linear(4, 4), composable(nn.Sequential(nn.Dropout(), nn.Linear(4, 4))))
    return train(model, lambda: model(data()).sum().backward())


SOUND = [cases.gan, operators_that_save_scratch, nondeterministic_kernels, caches_and_records]
SOUND += [fixed_point, copies_that_stay_or_follow_whole, training_on_frozen_statistics]
SOUND += [second_passes_that_leave_no_trace, odd_buffers, another_default_device]
SOUND += [a_protected_layer_whose_recomputation_stops_early, a_gradient_inside_a_checkpoint]
SOUND += [a_composable_checkpoint]


@pytest.mark.parametrize("program", SOUND, ids=lambda program: program.__name__)
def test_a_sound_program(program):
    result, report = watched(program)
    assert_identical(result, seeded(program))
    assert_clean(report)


LAYERS = [
    *(nn.Tanh, nn.Dropout, nn.ReLU, partial(nn.LayerNorm, 4), partial(nn.Linear, 4, 4)),
    *(partial(nn.BatchNorm1d, 4), partial(ddpnorm.BatchNorm1d, 4), cases.Counter, cases.Warming),
    *(partial(cases.Scaled, where) for where in ("buffer", "parameter", "attribute")),
    lambda: nn.utils.spectral_norm(nn.Linear(4, 4)),
    lambda: ddpnorm.spectral_norm(nn.Linear(4, 4)),
    lambda: ddpnorm.parametrizations.spectral_norm(nn.Linear(4, 4)),
]


def random_program(seed, has_checkpoints, device):
    """Return the gradients and the state after two steps."""
    choose = random.Random(seed)
    layers = [nn.Linear(4, 4), *(choose.choice(LAYERS)() for _ in range(4))]
    model, cut = nn.Sequential(*layers).to(device), choose.randrange(1, 5)
    if choose.random() < 0.4:
        ddpnorm.protect(model)
    outer, *inner = (choose.choice([plain, kept, reentrant]) for _ in range(3))
    if outer is plain:
        inner[0] = choose.choice([kept, selective])
    if not has_checkpoints:
        outer, inner = plain, [plain, plain]
    parts, slopes = (model[:cut], model[cut:]), []
    for _ in range(2):
        x = data()
        output = outer(lambda x: inner[1](parts[1], inner[0](parts[0], x)), x.to(device))
        output.sin().sum().backward()
        slopes.append(x.grad)
    return (slopes, [p.grad for p in model.parameters() if p.requires_grad]), model.state_dict()


def agree(a, b, tolerance):
    with contextlib.suppress(AssertionError):
        assert_same(a, b, tolerance)
        return True
    return False


@ON_CPU_AND_GPU
@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize("seeds", [range(25), pytest.param(range(25, 250), marks=pytest.mark.slow)])
def test_random_programs_are_cleared_exactly_if_they_are_right(seeds, device):
    verdicts = set()
    for seed in seeds:
        with mock.patch("ddpnorm.check.names.Names._survey"):  # names take most of the time
            result, report = watched(random_program, seed, True, device)
        assert_identical(result, seeded(random_program, seed, True, device))
        gradients, state = seeded(random_program, seed, False, device)
        if not agree(result[0], gradients, 1e-4):  # a batch norm may cancel nearly all of a fault
            assert "recomputation differs" in report or "pending" in report, (seed, report)
        is_right = agree(result, (gradients, state), 1e-7)
        assert is_right == ("no problems" in report), (seed, report)
        verdicts.add(is_right)
    assert verdicts == {False, True}


def test_an_all_clear_says_what_was_seen_and_what_was_not():
    model = ddpnorm.convert(network())
    report = watched(lambda: train(model.double(), lambda: twice(model, data()).sum().backward()))[
        1
    ]
    assert report == (
        "ddpnorm check: no problems found in 3 optimizer steps\n\n"
        "Seen: 1 rank, 6 checkpoints, 2 stateful layers.\n"
        "Not seen: several ranks, a stateful layer in eval mode."
    )


needs_jit = pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no JIT")


def scripted():
    model = nn.Sequential(torch.jit.script(nn.BatchNorm1d(4)), nn.Linear(4, 4))
    with torch.no_grad():
        model(data())
    return kept(model.eval(), data()).sum().backward()


def traced():
    model, batch = network(), data()
    for _ in range(30):
        model(batch)
    with warnings.catch_warnings():
        warnings.simplefilter("error", torch.jit.TracerWarning)
        torch.jit.trace(model.eval(), batch)


def transformed():
    torch.func.vmap(torch.func.grad(lambda x: nn.Tanh()(x).sum()))(data())


def compiled():
    model = ddpnorm.convert(normed())
    step = torch.compile(lambda x: kept(model, x).sum(), backend="aot_eager", fullgraph=True)
    train(model, lambda: step(data()).backward())

    def broken(x):
        torch._dynamo.graph_break()
        return model(x).sin()

    for call in (kept, reentrant):
        torch.compile(lambda x, call=call: call(broken, x), backend="eager")(
            data()
        ).sum().backward()
        with warnings.catch_warnings():
            warnings.filterwarnings("error", ".*global hooks")
            call(torch.compile(model, backend="aot_eager"), data()).sum().backward()


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(
    ("program", "note"),
    [
        pytest.param(scripted, "TorchScript is not checked", marks=needs_jit),
        pytest.param(traced, "a tracer are not checked", marks=needs_jit),
        (transformed, "under torch.func"),
        pytest.param(compiled, "compiled code is not checked", marks=pytest.mark.compiler),
    ],
)
def test_what_is_hidden_runs_and_is_named(program, note):
    result, report = watched(program)
    assert result is None
    assert "no problems" in report and note in report, report


@pytest.mark.parametrize(
    "name",
    [
        "statistics.is_readable",
        "checkpoints.summarize",
        "checkpoints.state_of",
        "checkpoints.written_twice",
        "buffer_writes.difference",
    ],
)
def test_an_error_of_its_own_becomes_a_note(name):
    def program():
        model = normed()
        model.eval()(data()).sum().backward()
        return train(model.train(), lambda: kept(model, data()).sum().backward())

    watcher = Watcher(None)
    with mock.patch(f"ddpnorm.check.{name}", side_effect=KeyError("oops")), watcher.watching():
        result = seeded(program)
    assert_identical(result, seeded(program))
    assert "so some went unchecked (KeyError: 'oops')" in watcher.findings.report()


def test_memory_does_not_grow_with_the_steps():
    model, counts = network(), []

    def step():
        with torch.no_grad():
            model(batch := data())
        reentrant(model[2:], kept(model[:2], batch)).sum().backward()

    with Watcher(None).watching():
        for _ in range(3):
            train(model, step, steps=30)
            gc.collect()
            counts.append(len(gc.get_objects()))
    assert counts[2] - counts[1] < 25


@pytest.mark.parametrize("call", [kept, reentrant])
def test_it_keeps_no_activation_and_leaves_nothing_to_the_collector(call):
    model, seen = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Tanh()), []
    model[1].register_forward_hook(lambda _, __, output: seen.append(weakref.ref(output)))
    gc.disable()
    try:
        with Watcher(None).watching():
            seen.append(weakref.ref(input := data() * 2))
            loss = call(model, input).sum()
            assert seen[1]() is None
            loss.backward()
            del loss, input
            assert [reference() for reference in seen] == [None] * 3
    finally:
        gc.enable()


@pytest.mark.parametrize("write", [lambda t: t.mul_(2), lambda t: t.data.mul_(2)])
@pytest.mark.parametrize("multiply", [saving.scaled, saving.Scaled.apply])
def test_a_buffer_that_a_function_saves_is_reported_until_it_is_protected(write, multiply):
    def program(change):
        layer = change(module(lambda m, x: multiply(x, write(m.scale)), scale=torch.ones(4)))
        layer(layer(torch.ones(4, requires_grad=True))).sum().backward()

    assert "pending backward" in watched(program, lambda layer: layer)[1]
    assert_clean(watched(program, ddpnorm.protect)[1])
