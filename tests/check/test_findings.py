"""Each fault is caught and named, and the printed advice gives the result that it should have."""

import random
import re

import pytest
import torch
from torch import nn

import ddpnorm

from ..support import error
from . import local_cases as cases
from .harness import Advice, assert_caught_and_fixed, watched
from .local_cases import after, checkpointed, kept, network, normed, plain, reentrant

DIFFERS, TWICE, PENDING = "recomputation differs", "written again", "pending backward"
SPECTRAL = [DIFFERS, "0 (Linear) in Sequential: ", "after weight_u, weight_v changed", "convert"]
SCALED = [DIFFERS, "1 (Scaled) in Sequential: ", "after scale changed", "protect"]
OUTSIDE = [DIFFERS, "the checkpointed function", "Pass the values in"]
CASES = {
    "spectral norm": (checkpointed(network, kept), *SPECTRAL, "written twice, running_mean is"),
    "reentrant": (checkpointed(network, reentrant), *SPECTRAL),
    "hand-written checkpoint": (checkpointed(network, cases.Recompute.apply), *SPECTRAL),
    "nested": (checkpointed(network, cases.nested), *SPECTRAL),
    "buffer": (checkpointed(after(cases.Scaled, "buffer"), kept), *SCALED),
    "frozen parameter": (checkpointed(after(cases.Scaled, "parameter"), kept), *SCALED),
    "attribute": (checkpointed(after(cases.Scaled, "attribute"), reentrant), *SCALED),
    "number": (checkpointed(after(cases.Warming), kept), "1 (Warming)", "after calls changed"),
    "child's codebook": (
        checkpointed(after(cases.Quantizer), kept),
        *["1.codes (Embedding)", "after weight changed", "protect"],
    ),
    "method": (cases.method, DIFFERS, "Block: ", "after gain changed", "protect"),
    "global": (cases.outside_state(lambda _: torch.tensor(random.random())), *OUTSIDE),
    "generator": (cases.outside_state(lambda g: torch.rand(4, generator=g)), *OUTSIDE),
    "unsaved generator": (cases.unsaved_generator, DIFFERS, "1 (Dropout)"),
    "mode": (cases.interrupted(nn.Module.eval, "eval() after"), "after the mode changed"),
    "parameter": (
        cases.interrupted(lambda model: model[3].weight.data.mul_(2), "parameters after"),
        *["3 (Linear)", "after weight changed"],
    ),
    "statistics read later": (
        cases.eval_then_training(kept, lambda: nn.BatchNorm1d(4)),
        *[DIFFERS, "after running_mean, running_var", "convert"],
    ),
    "statistics": (checkpointed(normed, kept), TWICE, "running_mean is 90% off", "convert"),
    "count": (checkpointed(after(cases.Counter), kept), TWICE, "count counts twice", "protect"),
    "saved statistics": (cases.eval_then_training(plain, normed), PENDING, "running_", "convert"),
    "saved buffer": (cases.two_forwards, PENDING, "1 (Uncopied) in Sequential: scale is"),
    "GradCache": (cases.grad_cache(network), "repeated with grad", "second output is", "fork_s"),
    "GradCache, statistics": (cases.grad_cache(normed), "outputs agree; running_mean, running_var"),
    "GradCache, by hand": (cases.grad_cache(after(cases.Scaled, "buffer")), "scale advanced twice"),
    "GradCache, parameter": (cases.grad_cache(after(cases.Quantizer)), "weight advanced twice"),
    "average": (cases.averaged(normed), "never updated", "1 (BatchNorm1d)", "recalibrate"),
    "average, not affine": (cases.averaged(lambda: normed(affine=False)), "never updated"),
    "average that starts late": (cases.averaged(normed, starts_late=True), "never updated"),
    "overflow": (cases.overflow, "not finite", "1 (BatchNorm1d)", "model(batch)", "convert"),
    "overflow by hand": (cases.overflow_by_hand, "not finite", "100% of running_mean"),
    "loaded overflow": (cases.loaded_overflow, "not finite", "recalibrate"),
    "stalled": (cases.stalled, "stalled", "0 (BatchNorm1d)", "float()"),
    "stale vectors": (cases.stale_vectors, "stale vectors", "layer(data())", "recalibrate"),
    "idle hook": (cases.idle_hook, "never runs", "out_proj", "parametrizations.spectral_norm"),
}


@pytest.mark.parametrize("name", CASES)
def test_a_fault(name):
    assert_caught_and_fixed(*CASES[name])


def test_the_buffer_behind_torchs_in_place_error():
    case = cases.eval_then_training(plain, cases.trained_network)
    assert_caught_and_fixed(case, "so torch raises", "the script failed", raises=True)


def test_frozen_statistics_that_move_are_a_note():
    assert_caught_and_fixed(cases.frozen_backbone, "Note: A frozen", "0.1 (Batch", is_note=True)


@pytest.mark.parametrize("shape", [(8, 4), (64, 32, 16, 4)])
def test_the_difference_is_measured(shape):
    outputs = []

    def program():
        layer = cases.Scaled("buffer")
        layer.register_forward_hook(lambda _, __, output: outputs.append(output))
        reentrant(
            layer, (5 * torch.randn(4) * torch.ones(shape)).requires_grad_().view(-1, 4)
        ).sum().backward()

    shown = int(re.search(r"(\d+)% off, after", watched(program)[1])[1])
    assert shown == pytest.approx(100 * error(outputs[1], outputs[0]), abs=2)


def test_the_worst_comes_first():
    class Slight(cases.Warming):
        def forward(self, x):
            self.calls += 1
            return (x * (1 + self.calls / 100)).tanh()

    def program():
        for layer in (cases.Counter(), Slight(), cases.Warming()):
            kept(layer, cases.data()).sum().backward()

    report = watched(program)[1]
    assert re.findall(r"(Counter|Slight|Warming):", report) == ["Warming", "Slight", "Counter"]


def test_protect_is_not_advised_twice():
    class Drawing(cases.Quantizer):
        def forward(self, x):
            return (super().forward(x) * random.random()).tanh()

    report = watched(lambda: kept(ddpnorm.protect(Drawing()), cases.data()).sum().backward())[1]
    assert "Pass the values in" in report and "protect" not in "".join(Advice(report).lines)


def test_a_cached_pass_that_is_forked_chunk_by_chunk_is_still_wrong():
    def program():
        model, chunks = network()[0], cases.data().chunk(2)
        for chunk in chunks:
            with ddpnorm.fork_state(model), torch.no_grad():
                model(chunk)
        for chunk in chunks:
            model(chunk).sum().backward()

    report = watched(program)[1]
    assert "its second output is" in report and "advanced twice" not in report


def test_a_recomputation_of_another_shape_is_named():
    class Growing(cases.Warming):
        def forward(self, x):
            self.calls += 1
            return x.repeat(self.calls, 1)

    model = nn.Sequential(Growing(), nn.Tanh())
    outcome, report = watched(lambda: kept(model, cases.data()).sum().backward())
    assert "different metadata" in str(outcome)
    assert "0 (Growing) in Sequential: of another shape, after calls changed" in report
