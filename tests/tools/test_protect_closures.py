"""Checkpoints that use a protected module's state without calling the module."""

import gc
import random
import weakref
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import ddpnorm

from ..support import assert_same
from .hand_written import Opaque
from .stateful_programs import Scale
from .test_protect_state import (
    EACH_KIND,
    assert_as_unprotected,
    batch,
    drifting,
    held_bytes,
    kept,
    linear,
    module,
    ones,
    plainly,
    trained,
)

reentrant = partial(checkpoint, use_reentrant=True)


def assign(owner):
    owner.state = owner.state + 1


def assign_data(owner):
    owner.state.data = owner.state + 1


# How to make the state, how a checkpoint reads it, and how the call changes it afterwards.
STATES = {
    "number": (lambda: 2, lambda state: state, assign),
    "list": (lambda: [0], len, lambda owner: owner.state.append(1)),
    "generator": (lambda: random.Random(0), random.Random.random, lambda owner: None),
    "tensor": (ones, lambda state: state, lambda owner: owner.state.add_(1)),
    "assigned tensor": (ones, lambda state: state, assign),
    "assigned data": (ones, lambda state: state.data, assign_data),
    "written tensor": (ones, lambda state: state.add_(1), lambda owner: None),
    "buffer": (lambda: nn.Buffer(ones()), lambda state: state, lambda owner: owner.state.add_(1)),
    "frozen": (lambda: nn.Parameter(ones(), False), lambda s: s, lambda o: o.state.data.add_(1)),
}
# Each returns a function that gives the owner's state.
ROUTES = {
    "attribute": lambda model, owner: lambda: owner.state,
    "index": lambda model, owner: lambda: (model if owner is model else model.blocks[0]).state,
    "captured": lambda model, owner: lambda state=owner.state: state,
}
CHILDREN = {"none": None, "protected": lambda: module(lambda self, x: x), "torch's": linear}


def run(model, through):
    model.through = through
    return trained(model, plainly)


def applying():
    """A child that runs its parent's code, as a transformer's residual connection often does."""
    return module(lambda self, through, function, x: through(function, x))


# Each runs a model's function in a checkpoint.
STARTERS = {
    "model": lambda model, function, x: model.through(function, x),
    "child": lambda model, function, x: model.outer(model.through, function, x),
    "child, nested": lambda model, function, x: model.outer(
        model.through, partial(model.inner, model.through, function), x
    ),
}


@EACH_KIND
@pytest.mark.parametrize("child", CHILDREN)
@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("state", STATES)
@pytest.mark.parametrize("is_passed_on", [False, True])
@pytest.mark.parametrize("starter", STARTERS)
def test_it_recomputes_from_what_it_first_read(through, child, route, state, is_passed_on, starter):
    initial, read, change = STATES[state]

    def owner_in(model):
        return model.blocks[0] if CHILDREN[child] else model

    def forward(self, x):
        get, shift = ROUTES[route](self, owner_in(self)), self.shift if is_passed_on else shifted
        for _ in range(2):
            x = STARTERS[starter](self, lambda x: shift(x, read(get())), x)
            change(owner_in(self))
        return x

    def shifted(x, amount):
        return (x + amount).sin()

    def make():
        blocks = nn.ModuleList([(CHILDREN[child] or linear)()])
        model = module(forward, blocks=blocks, shift=module(lambda self, *args: shifted(*args)))
        model.outer, model.inner = applying(), applying()
        owner_in(model).state = initial()
        return model

    assert_as_unprotected(make, through, run)


@EACH_KIND
def test_a_function_saves_a_captured_tensor(through):
    def forward(self, x):
        scale = self.scale
        output = self.through(lambda x: Scale.apply(x, scale).sin(), x)
        scale.add_(1)
        return output

    model, input = ddpnorm.protect(module(forward, scale=ones(), through=through)), batch()
    model(input).sum().backward()
    assert_same(input.grad, input.cos())


@EACH_KIND
def test_state_that_it_makes_itself_is_not_copied(through):
    def forward(self, x):
        def code(x):
            self.attention = (x @ x.T).detach()
            return self.attention @ x

        return through(code, x)

    model, input = ddpnorm.protect(module(forward)), ones(500, 1).requires_grad_()
    size, _ = held_bytes(lambda: model(input))
    assert model.attention.nbytes <= size < 1.5 * model.attention.nbytes


@EACH_KIND
@pytest.mark.parametrize("is_looked_up", [False, True])
def test_an_attribute_that_it_sets_and_the_call_resets(through, is_looked_up):
    def forward(self, x):
        layer = self.layer

        def code(x):
            layer.depth += 1
            return ((self.layer if is_looked_up else layer)(x) * layer.depth).sin()

        output = self.through(code, x)
        layer.depth = 0
        return output

    def make():
        model = module(forward, layer=linear())
        model.layer.depth = 0
        return model

    assert_as_unprotected(make, through, run)


def test_without_a_tensor_argument_a_change_to_a_childs_list_raises():
    def forward(self, x):
        history = self.inner.history
        return kept(lambda: (history.append(1) or x * len(history)).sin())

    model = ddpnorm.protect(module(forward, inner=module(None, history=[])))
    with pytest.raises(RuntimeError, match=r"changes Layer\.history before"):
        model(batch()).sum().backward()


def test_an_opaque_checkpoint_raises_if_a_captured_tensor_has_changed():
    def forward(self, x):
        scale = self.scale
        output = self.through(lambda x: (x + scale).sin(), x)
        scale.add_(self.step)
        return output

    assert_as_unprotected(lambda: module(forward, scale=ones(), step=0), Opaque.apply, run)
    with pytest.raises(RuntimeError, match=r"shape \[4\] in its closure, which has changed"):
        run(ddpnorm.protect(module(forward, scale=ones(), step=1)), Opaque.apply)


@pytest.mark.parametrize("starter", STARTERS)
@pytest.mark.parametrize("is_in_a_call", [False, True])
@pytest.mark.parametrize("state", ["number", "list", "tensor", "buffer"])
@pytest.mark.parametrize("owner", ["model", "sibling"])
def test_an_opaque_checkpoint_raises_if_another_modules_state_has_changed(
    starter, is_in_a_call, state, owner
):
    initial, read, change = STATES[state]

    def forward(self, x):
        holder = getattr(self, owner, self)

        def code(x):
            return (x + read(holder.state)).sin()

        function = partial(self.last, plainly, code) if is_in_a_call else code
        output = STARTERS[starter](self, function, x)
        if self.changes:
            change(holder)
        return output

    def make(changes=False):
        children = {name: applying() for name in ("outer", "inner", "last", "sibling")}
        model = module(forward, changes=changes, **children)
        getattr(model, owner, model).state = initial()
        return model

    assert_as_unprotected(make, Opaque.apply, run)
    with pytest.raises(RuntimeError, match=r"uses Layer\.state, which has changed"):
        run(ddpnorm.protect(make(changes=True)), Opaque.apply)


@pytest.mark.parametrize("state", ["number", "list", "tensor", "new"])
@pytest.mark.parametrize("holder", ["parent", "torch's layer", "our layer"])
@pytest.mark.parametrize("is_a_module", [False, True])
def test_an_opaque_checkpoint_raises_if_an_attribute_in_reach_has_changed(
    state, holder, is_a_module
):
    initial, read, change = STATES.get(state, (None, float, lambda o: setattr(o, "state", 3)))

    def reads(self, x):
        return (x + read(getattr(self.holder(), "state", 1))).sin()

    def forward(self, x):
        child = self.child
        output = self.through(child if is_a_module else lambda x: reads(child, x), x)
        if self.changes:
            change(child.holder())
        return output

    def make(changes=False):
        layer = ddpnorm.BatchNorm1d(4) if holder == "our layer" else nn.Tanh()
        model = module(forward, changes=changes, child=module(reads), layer=layer)
        model.child.holder = weakref.ref(model if holder == "parent" else layer)
        if initial:
            model.child.holder().state = initial()
        return model

    assert_as_unprotected(make, Opaque.apply, run)
    model = ddpnorm.protect(make(changes=True))
    classes = list(map(type, model.modules()))
    with pytest.raises(RuntimeError, match=r"uses \w+\.state, which has changed"):
        run(model, Opaque.apply)
    assert list(map(type, model.modules())) == classes


def test_an_opaque_checkpoint_raises_if_it_counts_on_torchs_layer():
    def forward(self, x):
        layer = self.layer

        def code(x):
            layer.uses += 1
            return (x * layer.uses).sin()

        return Opaque.apply(code, x)

    model = ddpnorm.protect(module(forward, layer=linear()))
    model.layer.uses = 0
    with pytest.raises(RuntimeError, match=r"uses Linear\.uses, which has changed"):
        model(batch()).sum().backward()


@pytest.mark.filterwarnings("ignore:.*weight_norm.*deprecated")
def test_an_opaque_checkpoint_may_assign_attributes_and_change_our_layers_options():
    def forward(self, x):
        def code(x):
            self.latest = self.norm(self.layer(x)).detach()
            return (x * self.latest + self.layer(x)).sin()

        output = self.through(code, x)
        self.norm.eps *= 2
        return output

    def results(through):
        torch.manual_seed(0)
        layers = {"layer": nn.utils.weight_norm(linear()), "norm": ddpnorm.BatchNorm1d(4).double()}
        model, input = ddpnorm.protect(module(forward, through=through, **layers)), batch()
        with torch.no_grad():
            model.layer.weight_g.mul_(2)  # so that the hook assigns another weight
        (model(input) + model(input * 2)).sum().backward()
        return input.grad, model.layer.weight_v.grad, model.latest

    assert_same(results(Opaque.apply), results(plainly))


@pytest.mark.parametrize("through", [kept, reentrant, Opaque.apply])
@pytest.mark.parametrize("starter", STARTERS)
def test_a_child_calls_its_sibling(through, starter):
    def forward(self, x):
        return STARTERS[starter](self, partial(self.last, plainly, self.sibling), x)

    def make():
        children = {name: applying() for name in ("outer", "inner", "last")}
        return module(forward, sibling=drifting(), **children)

    assert_as_unprotected(make, through, run)


@pytest.mark.parametrize("through", [kept, reentrant, Opaque.apply])
@pytest.mark.parametrize("place", ["caller", "called", "other"])
def test_a_stored_loss_keeps_no_earlier_step_alive(through, place):
    def forward(self, x):
        output = through(self.called, x)
        getattr(self, place, self).record.loss = getattr(self, place, self).loss = output
        return output

    model, outputs = module(forward, called=drifting(), other=drifting()), []
    for each in model.modules():
        each.record = SimpleNamespace()
    ddpnorm.protect(model)
    for _ in range(4):
        outputs.append(weakref.ref(output := model(batch())))
        output.sum().backward()
    gc.collect()
    assert [each() is not None for each in outputs] == [False, False, False, True]


def test_a_hand_written_checkpoint_needs_retain_graph_for_a_second_backward():
    model, input, expected = ddpnorm.protect(drifting()), batch(), batch()
    loss = Opaque.apply(partial(Opaque.apply, model), input).sum()
    loss.backward(retain_graph=True)
    loss.backward()
    (2 * drifting()(expected)).sum().backward()
    assert_same(input.grad, expected.grad)
    with pytest.raises(RuntimeError, match="Pass retain_graph=True"):
        loss.backward()
