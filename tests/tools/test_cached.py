"""cached(), against torch's parametrization under parametrize.cached()."""

import contextlib
import copy
import functools
import pickle
import random

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize
from torch.utils.checkpoint import checkpoint

import ddpnorm

from ..distributed.oracle import from_every_rank
from ..ranks import run_ranks
from ..support import assert_identical, assert_same, snapshot

KINDS = pytest.mark.parametrize(
    "norm",
    [ddpnorm.spectral_norm, ddpnorm.parametrizations.spectral_norm],
    ids=["hook", "parametrization"],
)


class Net(nn.Module):
    """A recurrent layer, and two heads."""

    def __init__(self, norm):
        super().__init__()
        self.first, self.cell, self.left, self.right = (norm(nn.Linear(4, 4)) for _ in range(4))

    def forward(self, x, head="left", wrap=lambda function, x: function(x)):
        x = self.first(x)
        for _ in range(3):
            x = wrap(lambda x: self.cell(x).tanh(), x)
        return getattr(self, head)(x)


def pair():
    torch.manual_seed(0)
    torchs = Net(nn.utils.parametrizations.spectral_norm).double()
    with torch.no_grad():  # so that each iteration moves the vectors
        for parameter in torchs.parameters():
            parameter.normal_()
    ours = copy.deepcopy(torchs)
    return ddpnorm.convert(ours), torchs


@contextlib.contextmanager
def torchs_block(model):
    with parametrize.cached():
        for layer in model.children():
            assert layer.weight is layer.weight
        yield


def batch(seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(5, 4, dtype=torch.float64, generator=generator).requires_grad_()


def state(model):
    return [p.grad for p in model.parameters()], list(model.buffers())


def two_batches(model, block, wrap):
    with block(model):
        loss = model(batch(0), wrap=wrap).sin().sum() + model(batch(1), wrap=wrap).cos().sum()
    loss.backward()


def checkpointed_whole(model, block, wrap):
    with block(model):
        loss = wrap(lambda x: model(x, wrap=wrap), batch()).sin().sum()
    loss.backward()


def block_in_a_checkpoint(model, block, wrap):
    def region(x):
        with block(model):
            return model(model(x), wrap=wrap)

    wrap(region, batch()).sin().sum().backward()


def backward_in_another_block(model, block, wrap):
    with block(model):
        loss = model(batch(0), wrap=wrap).sin().sum()
    with block(model):
        loss.backward()
        model(batch(1), "right", wrap).sin().sum().backward()


def nested(model, block, wrap):
    with block(model):
        with block(model):
            loss = model(batch(0), wrap=wrap).sin().sum()
        (loss + model(batch(1), wrap=wrap).sin().sum()).backward()


def retained(model, block, wrap):
    with block(model):
        output = model(batch(), wrap=wrap)
    output.sin().sum().backward(retain_graph=True)
    output.cos().sum().backward()


def separate_heads(model, block, wrap):
    with block(model):
        losses = [wrap(head, batch()).sin().sum() for head in (model.left, model.right)]
    for loss in losses:
        loss.backward()


SCENARIOS = [
    two_batches,
    checkpointed_whole,
    block_in_a_checkpoint,
    backward_in_another_block,
    nested,
    retained,
    separate_heads,
]


def call(function, x):
    return function(x)


@pytest.mark.parametrize("scenario", SCENARIOS)
@pytest.mark.parametrize("reentrant", [None, False, True])
def test_it_gives_what_torchs_cache_gives(scenario, reentrant):
    ours, torchs = pair()
    wrap = call if reentrant is None else functools.partial(checkpoint, use_reentrant=reentrant)
    for training in (True, True, False):
        with ddpnorm.use_backend("native"):
            scenario(ours.train(training), ddpnorm.cached, wrap)
        scenario(torchs.train(training), torchs_block, call)
        assert_same(state(ours), state(torchs))
    assert_same(ours.train()(batch()), torchs.train()(batch()))


@pytest.mark.parametrize("scenario", SCENARIOS)
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoints_change_nothing_for_the_hook(scenario, reentrant):
    ours = Net(ddpnorm.spectral_norm).double()
    plain = copy.deepcopy(ours)
    for _ in range(2):
        scenario(ours, ddpnorm.cached, functools.partial(checkpoint, use_reentrant=reentrant))
        scenario(plain, ddpnorm.cached, call)
        assert_same(state(ours), state(plain))


def test_one_node_serves_every_layer_on_every_backend(device):
    ours, torchs = (model.to(device) for model in pair())
    for model, block in ((ours, ddpnorm.cached), (torchs, torchs_block)):
        model.first.requires_grad_(False)
        with block(model):
            nodes = {layer.weight.grad_fn for layer in model.children()}
            model(batch().to(device)).sin().sum().backward()
        assert len(nodes - {None}) == (1 if model is ours else 3)
    assert_same(state(ours), state(torchs))
    assert ours.right.parametrizations.weight.original.grad is None


def test_derivatives_of_any_order():
    ours, torchs = pair()
    for model, block in ((ours, ddpnorm.cached), (torchs, torchs_block)):
        with block(model):
            loss = model(input := batch()).sin().sum()
        wanted = [input, *model.cell.parameters()]
        slopes = torch.autograd.grad(loss, wanted, create_graph=True)
        sum(slope.square().sum() for slope in slopes).backward()
    assert_same(state(ours), state(torchs))


def test_hooks_options_and_mixed_types_are_as_one_call_of_each():
    hook, parametrization = ddpnorm.spectral_norm, ddpnorm.parametrizations.spectral_norm
    squashed = parametrize.register_parametrization(nn.Conv1d(4, 4, 1), "weight", nn.Tanh())
    ours = nn.Sequential(
        hook(nn.Conv1d(4, 4, 1), n_power_iterations=3, target=2.0),
        hook(nn.Conv1d(4, 4, 3, padding=1), input_size=2),
        parametrization(nn.ConvTranspose1d(4, 4, 1), clip=True, target=0.1),
        parametrization(squashed),
        parametrization(nn.Conv1d(4, 4, 1), "bias"),
    )
    ours = nn.ModuleList([ours.double(), hook(nn.Linear(2, 2))])
    plain, input = copy.deepcopy(ours), torch.randn(3, 4, 2, dtype=torch.float64)
    with ddpnorm.cached(ours):
        first, second = (ours[1](ours[0](input).float()) for _ in range(2))
    assert_identical(first, second)
    expected = plain[1](plain[0](input).float())
    for output in (first, expected):
        output.sin().sum().backward()
    assert_identical((first, state(ours)), (expected, state(plain)))


def test_hooks_on_other_names_and_modules_that_watch_their_attributes():
    class Watching(nn.Bilinear):
        def __setattr__(self, name, value):
            super().__setattr__(name, value * 2 if name == "weight" and value.grad_fn else value)

    layers = [nn.Linear(4, 4), nn.RNNCell(4, 4), Watching(4, 4, 4)]
    layers[0].bias = nn.Parameter(torch.randn(1, 4))
    for layer, names in zip(layers, (["weight", "bias"], ["weight_ih"], ["weight"]), strict=True):
        for name in names:
            ddpnorm.spectral_norm(layer, name)
    ours = nn.ModuleList(layers).double()
    plain, outputs = copy.deepcopy(ours), []
    for model, block in ((ours, ddpnorm.cached), (plain, contextlib.nullcontext)):
        with block(model):
            outputs.append(model[2](model[1](model[0](batch())), batch()))
        outputs[-1].sin().sum().backward()
    assert_identical((outputs[0], state(ours)), (outputs[1], state(plain)))


def test_autocast():
    ours, torchs = (model.float() for model in pair())
    with torchs_block(torchs), torch.autocast("cpu"):  # torch's own would iterate in bfloat16
        expected = torchs(batch().float())
    with torch.autocast("cpu"), ddpnorm.cached(ours):
        actual = ours(batch().float())
    for output in (actual, expected):
        output.sum().backward()
    torch.testing.assert_close((actual, state(ours)), (expected, state(torchs)))


@pytest.mark.compiler
@pytest.mark.parametrize("where", ["outside", "inside", "broken", "checkpointed"])
@pytest.mark.parametrize("hooked", [False, True])
def test_compiled(where, hooked):
    torch.compiler.reset()
    ours = Net(ddpnorm.spectral_norm).double() if hooked else pair()[0]
    eager = copy.deepcopy(ours)
    compile = functools.partial(torch.compile, backend="aot_eager")
    model = (
        compile(ours, fullgraph=where == "outside")
        if where in ("outside", "checkpointed")
        else ours
    )

    def loss(x):
        with ddpnorm.cached(ours):
            if where == "broken":
                torch._dynamo.graph_break()
            x = checkpoint(model, x, use_reentrant=False) if where == "checkpointed" else model(x)
            return model(x).sin().sum()

    step = compile(loss, fullgraph=where == "inside") if model is ours else loss
    for seed in range(2):
        step(batch(seed)).backward()
        with ddpnorm.cached(eager):
            eager(eager(batch(seed))).sin().sum().backward()
        assert_same(state(ours), state(eager))
    assert_same(model(batch()), eager(batch()))


def fused_step(model):
    torch.optim.Adam(model.parameters(), fused=True).step()


CHANGES = {
    "step": lambda model: torch.optim.SGD(model.parameters(), 0.1).step(),
    "fused step": fused_step,
    "load": lambda model: model.load_state_dict(snapshot(model)),
    "cast": lambda model: model.float().double(),
    "eval": lambda model: model.eval(),
}


@pytest.mark.parametrize("change", CHANGES)
@KINDS
def test_a_stale_weight_is_an_error_and_is_then_gone(change, norm):
    ours = Net(norm).double()
    with pytest.raises(RuntimeError, match="out of date"), ddpnorm.cached(ours):
        keep = [p.data for p in ours.parameters()]  # so that a cast can't get the same address
        ours(batch()).sum().backward()
        CHANGES[change](ours)
        ours(batch())
    twin = copy.deepcopy(ours)
    assert_identical(ours(batch()), twin(batch()))
    assert keep


def test_a_compiled_model_notices_too():
    torch.compiler.reset()
    ours, _ = pair()
    compiled = torch.compile(ours, backend="aot_eager")
    with pytest.raises(RuntimeError, match="out of date"), ddpnorm.cached(ours):
        compiled(batch()).sum().backward()
        CHANGES["step"](ours)
        compiled(batch())


@KINDS
def test_a_replaced_weight_is_an_error(norm):
    ours = Net(norm).double()
    others = {name: p.detach().clone().requires_grad_() for name, p in ours.named_parameters()}
    with pytest.raises(RuntimeError, match="replaced"), ddpnorm.cached(ours):
        torch.func.functional_call(ours, others, batch())


@KINDS
def test_gradients_that_would_be_lost_or_wrong_are_errors(norm):
    ours = Net(norm).double()
    with contextlib.ExitStack() as stack, pytest.raises(RuntimeError, match="turned on"):
        with torch.no_grad():
            stack.enter_context(ddpnorm.cached(ours))
        ours(batch())
    with ddpnorm.cached(ours):
        loss = ours.left(batch()).sum()
    CHANGES["load"](ours)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_copy_made_in_the_block_is_outside_it():
    model = ddpnorm.spectral_norm(nn.Linear(4, 4)).double()
    with ddpnorm.cached(model):
        copies = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
    expected = model(batch())
    for each in copies:
        assert_identical(each(batch()), expected)


@pytest.mark.parametrize("norm", [nn.utils.spectral_norm, nn.utils.parametrizations.spectral_norm])
def test_torchs_layers_must_be_converted(norm):
    model = nn.Sequential(ddpnorm.spectral_norm(nn.Linear(4, 4)), norm(nn.Linear(4, 4)))
    before = snapshot(model)
    with pytest.raises(TypeError, match=r"^1\b.*ddpnorm\.convert"), ddpnorm.cached(model):
        pass
    assert_identical(model.state_dict(), before)


def _under_wrappers(rank):
    torchs_wrapper = functools.partial(
        nn.parallel.DistributedDataParallel, find_unused_parameters=True
    )
    for wrapper in (ddpnorm.DistributedDataParallel, torchs_wrapper):
        ours, torchs = pair()
        net = wrapper(ours)
        for step in range(3):
            ours.zero_grad(), torchs.zero_grad()
            with ddpnorm.cached(net):
                loss = net(batch(2 * step + rank)).sin().sum()
            loss.backward()
            with torchs_block(torchs):
                (sum(torchs(batch(2 * step + r)).sin().sum() for r in (0, 1)) / 2).backward()
            assert_same(state(ours), state(torchs))
        assert_identical(*from_every_rank(next(ours.buffers())))

    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    sharded = fully_shard(
        ddpnorm.spectral_norm(nn.Linear(4, 4)), mesh=init_device_mesh("cpu", (2,))
    )
    with pytest.raises(NotImplementedError, match="FSDP"), ddpnorm.cached(sharded):
        pass


def test_either_wrapper_and_fsdp():
    run_ranks(2, _under_wrappers)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("seed", range(10))
@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
def test_any_nesting_of_blocks_and_checkpoints(seed, reentrant):
    def program(choose, model, wrap, depth=0):
        kind = choose.choice(["call", "block", "checkpoint", "both"] if depth < 4 else ["call"])
        if kind == "call":
            return choose.choice([model.cell, model.left])
        first, second = (program(choose, model, wrap, depth + 1) for _ in range(2))
        owner = choose.choice([model, model.cell])

        def run(x):
            with contextlib.nullcontext() if kind == "checkpoint" else ddpnorm.cached(owner):
                return second(first(x).sin()).sin()

        return run if kind == "block" else functools.partial(wrap, run)

    results = []
    for wrap in (functools.partial(checkpoint, use_reentrant=reentrant), call):
        model, choose = pair()[0], random.Random(seed)
        with ddpnorm.cached(model.cell if seed % 2 else model.right):
            loss = program(choose, model, wrap)(batch()).sum()
        with ddpnorm.cached(model) if seed % 3 == 0 else contextlib.nullcontext():
            loss.backward()
        results.append(state(model))
    assert_same(*results)


class Adapter(nn.Module):
    def __init__(self, delta, is_registered):
        super().__init__()
        self.deltas = nn.ParameterList([delta]) if is_registered else [delta]

    def forward(self, weight):
        return weight + self.deltas[0]


@pytest.mark.parametrize("is_registered", [True, False])
@pytest.mark.parametrize("fused", [False, True])
def test_a_step_of_any_tensor_that_a_weight_is_made_from_is_noticed(is_registered, fused):
    layer, delta = nn.Linear(4, 4).requires_grad_(False), nn.Parameter(torch.zeros(4, 4))
    parametrize.register_parametrization(layer, "weight", Adapter(delta, is_registered))
    with ddpnorm.cached(ddpnorm.parametrizations.spectral_norm(layer)):
        layer(torch.ones(4)).sum().backward()
        torch.optim.SGD([delta], 1, fused=fused).step()
        with pytest.raises(RuntimeError, match="an optimizer step"):
            layer(torch.ones(4))


@KINDS
def test_unfreezing_is_noticed_by_a_reentrant_checkpoint(norm):
    layer = norm(nn.Linear(4, 4)).double().requires_grad_(False)
    with ddpnorm.cached(layer):
        loss = checkpoint(layer.requires_grad_(True), batch(), use_reentrant=True).sum()
    with pytest.raises(RuntimeError, match="gradients were turned on"):
        loss.backward()


def test_a_stale_weight_leaves_a_compiled_call_of_the_others_alone():
    torch.compiler.reset()
    (generator, _), (critic, _) = pair(), pair()
    compiled = torch.compile(generator, backend="aot_eager", fullgraph=True)
    with ddpnorm.cached(generator), ddpnorm.cached(critic):
        critic(compiled(batch()).detach()).sum().backward()
        CHANGES["step"](critic)
        assert_same(compiled(batch()), generator(batch()))
        CHANGES["load"](generator.right)
        assert_same(
            torch.compile(generator.left, backend="eager")(batch()), generator.left(batch())
        )


def test_the_hook_of_a_weight_that_the_backward_does_not_use_is_not_called():
    (ours, torchs), seen = pair(), []
    for name, parameter in ours.named_parameters():
        parameter.register_hook(lambda grad, name=name: seen.append(name))
    for model, block in ((ours, ddpnorm.cached), (torchs, torchs_block)):
        two_batches(model, block, call)
    assert_same(state(ours), state(torchs))
    assert len(seen) == 6 and not any(name.startswith("right") for name in seen)


@pytest.mark.parametrize("reentrant", [False, True])
def test_an_operator_norm_allows_several_backwards(reentrant):
    ours = ddpnorm.parametrizations.spectral_norm(nn.Conv1d(5, 2, 3).double(), input_size=4)
    plain = copy.deepcopy(ours)
    with ddpnorm.cached(ours):
        outputs = [checkpoint(ours, batch(seed), use_reentrant=reentrant) for seed in range(2)]
    for output in outputs:
        output.sin().sum().backward()
    plain(torch.stack([batch(0), batch(1)])).sin().sum().backward()
    assert_same(state(ours), state(plain))


def test_a_reentrant_checkpoint_on_each_layer_visits_each_weight_once():
    model, visits = nn.Sequential(*(ddpnorm.spectral_norm(nn.Linear(4, 4)) for _ in range(9))), []
    plain, x = copy.deepcopy(model.double()), batch()
    nodes = [torch.autograd.graph.get_gradient_edge(layer.weight_orig).node for layer in model]
    for node in nodes:
        node.register_prehook(visits.append)
    with ddpnorm.cached(model):
        for layer in model:
            x = checkpoint(layer, x, use_reentrant=True)
    x.sum().backward()
    plain(batch()).sum().backward()
    assert len(visits) == 9
    assert_same(state(model), state(plain))
