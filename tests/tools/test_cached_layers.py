"""Within `cached`, a layer keeps its hooks, and may be rebuilt, copied, traced or compiled."""

import contextlib
import copy
import pickle
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.modules import module as every_module
from torch.nn.utils import parametrize, prune

import ddpnorm
from ddpnorm._compat.module import is_compiled

from ..support import assert_identical, assert_same
from .test_cached import KINDS, batch, state

HOOKS = {
    "forward_pre": lambda module, inputs: tuple(2 * each for each in inputs),
    "forward": lambda module, inputs, output: output + 1,
    "full_backward_pre": lambda module, grads: tuple(3 * each for each in grads),
    "full_backward": lambda module, grads, _: tuple(5 * each for each in grads),
}


def twins(norm, kind=nn.Linear):
    layer = norm(kind(4, 4)).double()
    return layer, copy.deepcopy(layer)


def outcome(model, call=None):
    output = (model if call is None else call)(input := batch())
    output.sin().sum().backward()
    return output, input.grad, state(model)


@KINDS
def test_a_layer_and_its_class_are_left_as_they_were(norm):
    ours, twin = twins(norm)
    before, members = [set(vars(m)) - {"_cached"} for m in ours.modules()], dict(vars(type(ours)))
    with ddpnorm.cached(ours):
        assert_identical(outcome(ours), outcome(twin))
        assert not any(map(is_compiled, ours.modules()))
    assert [set(vars(module)) - {"_cached"} for module in ours.modules()] == before
    assert dict(vars(type(ours))) == members


@pytest.mark.filterwarnings("ignore:Full backward hook is firing")
@pytest.mark.parametrize("kind", HOOKS)
@pytest.mark.parametrize("path", ["", None, "parametrizations.weight"])
@pytest.mark.parametrize("is_late", [False, True])
def test_every_hook_still_runs(kind, path, is_late):
    """A path of None stands for a hook on all modules."""
    ours, twin = twins(ddpnorm.parametrizations.spectral_norm if path else ddpnorm.spectral_norm)
    outcomes = []
    for model, block in ((ours, ddpnorm.cached), (twin, contextlib.nullcontext)):
        if path is None:
            register = getattr(every_module, f"register_module_{kind}_hook")
        else:
            register = getattr(model.get_submodule(path), f"register_{kind}_hook")
        hook = mock.Mock(wraps=HOOKS[kind])
        with contextlib.ExitStack() as stack:
            steps = [lambda: block(model), lambda: register(hook)]  # noqa: B023
            for step in steps if is_late else reversed(steps):
                stack.enter_context(step())
            outcomes.append(outcome(model))
        hook.assert_called_once()
    assert_identical(*outcomes)


@pytest.mark.parametrize("kind", HOOKS)
def test_a_hook_on_the_parametrization_itself_runs_or_is_an_error(kind):
    ours, twin = twins(ddpnorm.parametrizations.spectral_norm)
    for model in (ours, twin):
        getattr(model.parametrizations.weight[0], f"register_{kind}_hook")(HOOKS[kind])
    with ddpnorm.cached(ours):
        if kind == "forward":
            assert_identical(outcome(ours), outcome(twin))
        else:  # the others put another tensor in place of the weight
            with pytest.raises(RuntimeError, match="replaced"):
                ours(batch())


def test_torchs_own_cache_still_fills_in_the_block():
    layer, _ = twins(ddpnorm.parametrizations.spectral_norm)
    with parametrize.cached():
        with ddpnorm.cached(layer):
            weight = layer.weight
        assert layer.weight is weight


def test_layers_that_share_their_parametrizations_iterate_once():
    ours, twin = twins(ddpnorm.parametrizations.spectral_norm)
    tied = ddpnorm.parametrizations.spectral_norm(nn.Linear(4, 4))
    tied.parametrizations.weight = ours.parametrizations.weight
    for layer in (ours, twin):
        layer.weight = batch().detach().repeat(4, 1)[:4] + torch.eye(4)  # far from the vectors
    with ddpnorm.cached(nn.Sequential(ours, tied)):
        assert_identical([ours.weight, tied.weight], [twin.weight] * 2)


@pytest.mark.parametrize("place", ["on the weight", "on another tensor", "in a child"])
def test_a_parametrized_layers_second_norm_is_cached_too(place):
    norm = ddpnorm.parametrizations.spectral_norm
    layer = norm(nn.Linear(4, 4))
    layer.other = nn.Parameter(torch.randn(4, 4))
    owner, name = layer, "other" if place == "on another tensor" else "weight"
    if place == "in a child":
        layer.child = owner = nn.Linear(4, 4)
    norm(owner, name)
    with ddpnorm.cached(layer):
        assert getattr(owner, name) is getattr(owner, name)


def test_the_parameter_may_be_pruned_after_a_block():
    ours, _ = twins(ddpnorm.parametrizations.spectral_norm)
    with ddpnorm.cached(ours.eval()):
        weight = ours.weight
    prune.identity(ours.parametrizations.weight, "original")
    assert_identical(ours.weight, weight)


@KINDS
def test_a_weight_that_is_frozen_in_the_block_gets_no_gradient(norm):
    ours, twin = twins(norm)
    with ddpnorm.cached(ours):
        assert not ours.requires_grad_(False)(batch().detach()).requires_grad
        assert_identical(outcome(ours), outcome(twin.requires_grad_(False)))


class OwnCall(nn.Linear):
    def _call_impl(self, input):
        return super()._call_impl(input) * 2


class Keywords(nn.Linear):
    def forward(self, input, *, module, hook, thread):
        return super().forward(input) * module + hook + thread


@pytest.mark.parametrize(
    ("kind", "keywords"), [(OwnCall, {}), (Keywords, {"module": 2, "hook": 3, "thread": 4})]
)
def test_a_layers_own_call_and_arguments_are_kept(kind, keywords):
    ours, twin = twins(ddpnorm.spectral_norm, kind)
    with ddpnorm.cached(ours):
        assert_identical(ours(batch(), **keywords), twin(batch(), **keywords))


@pytest.mark.parametrize(
    ("norm", "change"),
    [
        (ddpnorm.spectral_norm, ddpnorm.remove_spectral_norm),
        (ddpnorm.spectral_norm, ddpnorm.revert),
        (ddpnorm.parametrizations.spectral_norm, ddpnorm.revert),
        (
            ddpnorm.parametrizations.spectral_norm,
            lambda layer: parametrize.register_parametrization(layer, "weight", nn.Tanh()),
        ),
        (
            ddpnorm.parametrizations.spectral_norm,
            lambda layer: layer.parametrizations.weight.__setitem__(0, nn.Tanh().eval()),
        ),
    ],
    ids=["removed", "hook reverted", "parametrization reverted", "appended", "swapped"],
)
def test_a_layer_may_be_rebuilt_in_the_block(norm, change):
    ours, twin = (layer.eval() for layer in twins(norm))
    change(twin)
    with ddpnorm.cached(ours):
        change(ours)
        assert_same(ours(batch()), twin(batch()))
    assert_same(ours(batch()), twin(batch()))


def replicate(module):
    """As DataParallel does, which needs several GPUs."""
    replica = module._replicate_for_data_parallel()
    replica._parameters = {name: p.clone() for name, p in module._parameters.items()}
    replica._modules = {name: replicate(child) for name, child in module._modules.items()}
    return replica


@KINDS
def test_another_thread_may_call_the_layer_but_not_a_replica(norm):
    ours, twin = twins(norm)
    with ddpnorm.cached(ours), ThreadPoolExecutor(1) as pool:
        assert_identical(pool.submit(ours, batch()).result(), twin(batch()))
        with pytest.raises(RuntimeError, match="replaced, as by DataParallel"):
            pool.submit(replicate(ours), batch()).result()


class OwnState(nn.Linear):
    def __getstate__(self):
        return dict(vars(self))


def test_a_copy_of_the_whole_dict_is_a_layer_of_its_own():
    ours, _ = twins(ddpnorm.spectral_norm, OwnState)
    with ddpnorm.cached(ours):
        pickled, deep, shallow = pickle.dumps(ours), copy.deepcopy(ours), copy.copy(ours)
    assert b"ddpnorm._compat" not in pickled
    vars(shallow)["bias"] = None
    assert_identical(pickle.loads(pickled)(batch()), deep(batch()))
    assert_identical(shallow(batch()), F.linear(batch(), deep.weight))


@KINDS
def test_a_layer_made_in_inference_mode(norm):
    with torch.inference_mode():
        ours, twin = twins(norm)
        with ddpnorm.cached(ours):
            assert_identical(ours(batch()), twin(batch()))


def test_fx_still_refuses_to_trace_into_the_hook():
    ours, _ = twins(ddpnorm.spectral_norm, OwnState)
    with pytest.raises(RuntimeError, match="can't trace into"), ddpnorm.cached(ours):
        torch.fx.symbolic_trace(nn.Sequential(ours))


def test_fx_is_not_given_the_cached_weight_as_a_constant():
    ours, _ = twins(ddpnorm.parametrizations.spectral_norm)
    with ddpnorm.cached(ours):
        graph = torch.fx.Tracer().trace(ours)
    assert "parametrizations.weight" in [node.target for node in graph.nodes]


class Uncompiled(nn.Linear):
    @torch.compiler.disable(recursive=False)
    def forward(self, input):
        return super().forward(input)


def test_a_read_from_eager_code_in_a_compiled_model():
    torch.compiler.reset()
    ours, twin = twins(ddpnorm.parametrizations.spectral_norm, Uncompiled)
    compiled = torch.compile(nn.Sequential(ours), backend="eager")
    with ddpnorm.cached(ours):
        assert_identical(outcome(ours, compiled), outcome(twin))


@pytest.mark.compiler
@KINDS
@pytest.mark.parametrize("how", ["before", "within", "wrapped", "from eager code"])
def test_a_layer_that_is_compiled_on_its_own(norm, how):
    torch.compiler.reset()
    ours, twin = twins(norm)
    call, backend = ours, "aot_eager"
    if how == "before":
        ours.compile(backend=backend)
    elif how == "wrapped":
        call = torch.compile(ours, backend=backend)
    elif how == "from eager code":
        uncompiled = torch.compiler.disable(lambda input: ours(input), recursive=False)
        call = torch.compile(lambda input: uncompiled(input + 0), backend=backend)
    with ddpnorm.cached(ours):
        if how == "within":
            ours.compile(backend=backend)
        assert_same(outcome(ours, call), outcome(twin))
    assert_same(outcome(ours, call), outcome(twin))
    assert is_compiled(ours) == (how in ("before", "within"))
