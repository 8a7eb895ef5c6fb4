"""Random trees of modules that keep and update their state in every style that people use."""

import collections
import copy
import random
from functools import partial
from types import SimpleNamespace

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import ddpnorm

from .hand_written import Opaque

WIDTH = 4
CHECKPOINTS = {
    "reentrant": partial(checkpoint, use_reentrant=True),
    "not reentrant": partial(checkpoint, use_reentrant=False),
    "opaque": Opaque.apply,
}


def vector():
    return torch.rand(WIDTH, dtype=torch.float64) + 0.5


def summary(x):
    return x.detach().mean(0).tanh()


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, scale):
        ctx.save_for_backward(scale)
        return x * scale

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0], None


# Each style takes a Node and an input. `read` is a clone where torch alone would need one.


def in_place(self, x):
    y = x * self.read(self.scale)
    self.scale.lerp_(summary(x) + 1, 0.3)
    return y


def through_data(self, x):
    self.scale.data.mul_(0.9).add_(summary(x).abs() / 4)
    return x * self.read(self.scale)


def through_a_view(self, x):
    self.half_of_scale += summary(x)[:2] / 8
    return x / (1 + self.read(self.scale).abs())


def by_item_and_out(self, x):
    self.scale[1] = summary(x)[0] + 1
    torch.add(self.scale, summary(x) / 8, out=self.scale)
    return torch.cat([x[:, :2], x[:, 2:] * self.read(self.scale[:2])], 1)


def through_a_conversion(self, x):
    self.scale.to(x).add_(0.125)
    return x * self.read(self.scale.expand_as(x))


def in_a_function(self, x):
    self.scale.mul_(0.95)
    return Scale.apply(x, self.scale.clone() if self.program.needs_clones else self.scale)


def delay_line(self, x):
    y = x * self.read(self.last) + self.before
    self.before, self.last = self.last, summary(x)
    return y


def assigned_after_use(self, x):
    new = self.last / 2 + summary(x)
    y = x * self.read(new)
    self.last = new
    return y


def flag_and_table(self, x):
    if not self.is_ready:
        self.is_ready = True
        self.table = summary(x) + 2
    return x / self.read(self.table)


def counter(self, x):
    self.calls += 1
    return x * (1 + 1 / self.calls)


def plain_tensor(self, x):
    self.offset.add_(summary(x) / 4)
    return x * self.read(self.offset)


def new_attribute(self, x):
    self.made = getattr(self, "made", 1) + summary(x) / 4
    return x * self.read(self.made)


def containers(self, x):
    self.history.append(summary(x))
    self.record.pair = self.record.pair[1].add_(0.1), self.record.pair[0]
    self.counts["calls"] += 1
    return (
        x * self.read(self.history[0]) + x * self.read(self.record.pair[0]) / self.counts["calls"]
    )


def frozen_parameter(self, x):
    self.codes.data.lerp_(summary(x) + 1, 0.3)
    return x * self.read(self.codes)


def frozen_child(self, x):
    with torch.no_grad():
        self.teacher.weight.lerp_(self.linear.weight, 0.3)
    return x + self.teacher(x.detach()) * x


def first_batch_of_a_trained_parameter(self, x):
    if not self.is_scaled:
        self.gain.data.div_(2 + summary(x))
        self.is_scaled.fill_(True)
    return x + self.gain * x.detach()


def in_a_buffers_grad(self, x):
    self.deferred.grad = summary(x) + (0 if self.deferred.grad is None else self.deferred.grad)
    return x * (self.deferred.grad + 2)


def generator(self, x):
    return x * (1 + torch.rand(WIDTH, generator=self.generator, dtype=x.dtype, device=x.device))


def numpy_arrays(self, x):
    y = x * x.new_tensor(self.array) + float(self.end_of_array[0])
    self.end_of_array += summary(x).cpu().numpy()[:2] / 4
    self.array_of_scale *= 0.95
    return y * self.read(self.scale)


def other_generators(self, x):
    return x * (1 + self.pythons.random() + self.numpys.random() + self.legacy.rand())


def helper_object(self, x):
    self.schedule.step += 1
    self.meter.values.append(summary(x))
    self.meter.schedule.step += 2
    mean = sum(self.meter.values) / self.meter.schedule.step
    return x * (1 + 1 / self.schedule.step) * self.meter.squash(mean)


def function_of_torchs(self, x):
    y = F.batch_norm(x, self.mean, self.var, training=True)
    return y * self.read(self.var)


def norms(self, x):
    ratio = self.norm.running_var.sqrt()
    return self.spectral(self.norm(x * ratio)) * self.read(self.norm.running_var)


def recurrent(self, x):
    self.hidden = torch.tanh(self.linear(x) + 0.5 * self.hidden)
    return self.hidden + x


def child(self, x):
    return self.inner(x) if self.inner else self.linear(x)


def childs_buffer(self, x):
    other = self.inner or self
    other.scale.add_(0.0625)
    return x * self.read(other.scale)


def hook(self, args):
    return counter(self, in_place(self, *args))


# Each of these returns a closure, which holds the state or its module before a checkpoint starts.


def captured_tensors(self):
    other = self.inner or self
    scale, part, offset, codes = other.scale, self.scale[1:], other.offset, self.codes

    def closure(x):
        offset.data.add_(summary(x) / 8)
        y = x * self.read(scale) + self.read(offset) * self.read(part.data).sum()
        return Scale.apply(y, codes.clone() if self.program.needs_clones else codes) / 4

    return closure


def captured_module(self):
    other = self.inner or self
    layer, pythons, counts = other.linear, other.pythons, other.counts

    def closure(x):
        counts["calls"] += 1
        layer.uses = getattr(layer, "uses", 0) + 1
        factor = pythons.random() + 1 / layer.uses + 1 / counts["calls"] + other.is_ready
        return x * factor / (1 + other.calls) * self.read(other.offset)

    return closure


def passed_to_a_child(self):
    other, scale = self.inner or self, self.scale
    return lambda x: other.scaled(x, 1 + 1 / (1 + self.calls), scale)


CLOSURES = [captured_tensors, captured_module, passed_to_a_child]
STYLES = [
    *(in_place, through_data, through_a_view, by_item_and_out, through_a_conversion),
    *(in_a_function, delay_line, assigned_after_use, flag_and_table, counter, plain_tensor),
    *(new_attribute, containers, frozen_parameter, frozen_child, in_a_buffers_grad, generator),
    *(first_batch_of_a_trained_parameter, function_of_torchs, norms, childs_buffer),
    *(numpy_arrays, other_generators, helper_object),
    *CLOSURES * 2,
    *[child] * 6,
]


class Program:
    """How one copy of a tree runs. Without `kinds` of checkpoint, it takes none."""

    def __init__(self, kinds=(), needs_clones=True):
        self.kinds, self.needs_clones = kinds, needs_clones

    def run(self, choice, function, x, is_call=True):
        """An opaque checkpoint is exact only for a module's calls, and the others for any code."""
        kinds = [kind for kind in self.kinds if is_call or kind != "opaque"]
        if choice is None or not kinds:
            return function(x)
        return CHECKPOINTS[kinds[choice % len(kinds)]](function, x)


class Schedule:
    def __init__(self):
        self.step = 0


class Meter:
    def __init__(self):
        self.values, self.schedule, self.squash = [], Schedule(), torch.cos


class Node(nn.Module):
    def __init__(self, program, random, styles, depth, shared=None):
        super().__init__()
        self.program = program
        self.steps = [
            (random.choice(styles), random.choice([None, None, 0, 1, 2]), random.random() < 0.5)
            for _ in range(random.randint(1, 4))
        ]
        self.register_buffer("scale", vector() if shared is None else shared)
        self.register_buffer("half_of_scale", self.scale[:2])
        for name in ("last", "before", "deferred", "mean", "var", "hidden"):
            self.register_buffer(name, vector())
        self.register_buffer("table", None)
        self.register_buffer("is_scaled", torch.tensor(False))
        self.is_ready, self.calls, self.offset = False, 0, vector()
        self.history, self.counts = collections.deque(maxlen=2), collections.Counter()
        self.record = SimpleNamespace(pair=(vector(), vector()))
        self.generator = torch.Generator(self.scale.device).manual_seed(0)
        self.pythons, self.numpys = type(random)(0), np.random.default_rng(0)
        self.legacy, self.schedule = np.random.RandomState(0), Schedule()
        self.meter = Meter()
        self.array, self.array_of_scale = np.ones(WIDTH), self.scale.cpu().numpy()
        self.end_of_array = self.array[:1:-1]
        self.codes, self.gain = nn.Parameter(vector(), False), nn.Parameter(vector())
        linear = partial(nn.Linear, WIDTH, WIDTH, dtype=torch.float64)
        self.linear, self.teacher = linear(), linear().requires_grad_(False)
        self.norm = ddpnorm.BatchNorm1d(WIDTH, dtype=torch.float64)
        self.spectral = ddpnorm.spectral_norm(linear())
        shared = self.scale if random.random() < 0.3 else None
        self.inner = Node(program, random, styles, depth - 1, shared) if depth else None
        if random.random() < 0.2:
            self.register_forward_pre_hook(hook)

    def read(self, state):
        return state.clone() if self.program.needs_clones else state

    def scaled(self, x, number, tensor):
        return x * number * self.read(tensor)

    def run_closure(self, choice, closure, x):
        return self.program.run(choice, closure, x, False)

    def step(self, style, x):
        return style(self, x).sin() + x

    def forward(self, x):
        for style, choice, is_method in self.steps:
            if style in CLOSURES:
                starter = self.inner if self.inner and is_method else self
                x = starter.run_closure(choice, style(self), x).sin() + x
            elif is_method:
                x = self.program.run(choice, partial(self.step, style), x)
            else:
                x = self.program.run(choice, lambda x, f=style: f(self, x).sin() + x, x, False)
        return x


def make(seed, program, styles=STYLES, device="cpu"):
    torch.manual_seed(seed)
    with torch.device(device):
        return Node(program, random.Random(seed), styles, depth=2)


def state_of(model):
    """Copies of all that a Node keeps."""
    kept = []
    for node in (module for module in model.modules() if isinstance(module, Node)):
        numbers = node.is_ready, node.calls, node.counts["calls"], len(node.history)
        numbers += (getattr(node.linear, "uses", 0),)
        kept += [torch.tensor(numbers), node.offset, *node.history, *node.record.pair]
        kept += [node.generator.get_state(), node.deferred.grad, getattr(node, "made", None)]
        draws = (copy.deepcopy(each).random() for each in (node.pythons, node.numpys, node.legacy))
        kept += [torch.tensor([*node.array, node.schedule.step, *draws])]
    kept += model.state_dict().values()
    return [None if tensor is None else tensor.detach().clone() for tensor in kept]


def train(model, seed, before_backward=lambda: None):
    """Run steps of several calls each, and return everything that they gave."""
    choose, generator, results = random.Random(seed), torch.Generator().manual_seed(seed), []
    for _ in range(2):
        inputs = torch.randn(3, 5, WIDTH, dtype=torch.float64, generator=generator)
        inputs, outputs = inputs.to(model.scale).requires_grad_(), []
        for input in inputs[: choose.randint(1, 3)]:
            call = choose.choice([model, model, model.forward, partial(model.step, child)])
            twice, choice = choose.random() < 0.3, choose.choice([None, 0, 1, 2])
            function = (lambda x, f=call: f(f(x))) if twice else call
            outputs.append(model.program.run(choice, function, input))
        with torch.no_grad():
            results.append(model(inputs[0]) if choose.random() < 0.3 else None)
        before_backward()
        for is_last in (False, True)[choose.random() < 0.7 :]:
            sum(outputs).sum().backward(retain_graph=not is_last)
        for node in model.modules():
            if isinstance(node, Node):
                node.hidden = node.hidden.detach()
        grads = [None if p.grad is None else p.grad.clone() for p in model.parameters()]
        results += [outputs, inputs.grad, grads, state_of(model)]
    return results
