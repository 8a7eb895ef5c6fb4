"""`target`, `clip` and `input_size`, against singular value decompositions."""

import copy

import pytest
import torch
from torch import nn

import ddpnorm

from ..support import SPECTRAL_APIS, assert_identical, assert_same

APIS = pytest.mark.parametrize("apply", [a for a, _ in SPECTRAL_APIS.values()], ids=SPECTRAL_APIS)


def weight_of(module, input):
    module.eval()(input)
    return module.weight


@APIS
@pytest.mark.parametrize(("size", "clip"), [(0.5, False), (3.0, False), (0.5, True), (3.0, True)])
@pytest.mark.parametrize("name", ["weight", "bias"])
def test_target_and_clip(device, apply, size, clip, name):
    module = nn.Linear(6, 4).double().to(device)
    original = getattr(module, name)
    original.data *= size / torch.linalg.matrix_norm(original.data.view(4, -1), 2)
    apply(module, name, n_power_iterations=300, target=0.9, clip=clip)
    module(torch.ones(6, dtype=torch.float64, device=device))
    actual = getattr(module, name)

    norm = torch.linalg.matrix_norm(original.view(4, -1), 2)
    expected = original * (0.9 / norm).clamp(max=1 if clip else torch.inf)
    assert_same(actual, expected)
    if clip and size < 0.9:
        assert_identical(actual, original)
    for create_graph in (False, True):
        assert_same(
            *(
                torch.autograd.grad(w.sin().sum(), original, None, True, create_graph)
                for w in (actual, expected)
            )
        )


CONVOLUTIONS = {
    "plain": (lambda: nn.Conv2d(2, 3, 3, padding=1), (5, 6)),
    "stride": (lambda: nn.Conv2d(2, 3, (3, 2), stride=(2, 3), padding=(1, 0)), (6, 7)),
    "dilation_groups": (lambda: nn.Conv2d(4, 2, 3, dilation=2, groups=2, padding=1), (6, 5)),
    "same_even": (lambda: nn.Conv1d(2, 2, 4, padding="same"), 7),
    "valid": (lambda: nn.Conv1d(2, 2, 3, padding="valid"), (7,)),
    "circular": (lambda: nn.Conv2d(2, 2, 3, padding=1, padding_mode="circular"), (4, 3)),
    "reflect": (lambda: nn.Conv2d(2, 2, 3, 2, padding=2, padding_mode="reflect"), (4, 5)),
    "replicate": (lambda: nn.Conv3d(1, 2, 2, padding=1, padding_mode="replicate"), (2, 3, 2)),
    "transposed": (lambda: nn.ConvTranspose2d(4, 2, 3, 2, 1, output_padding=1, groups=2), (3, 4)),
    "transposed_dilated": (lambda: nn.ConvTranspose1d(2, 3, 3, 1, 1, 2, dilation=3), (4,)),
}


def operator_norm(module, weight, size):
    """The largest singular value of the matrix that the convolution applies."""
    shape = (module.in_channels, *([size] if isinstance(size, int) else size))
    basis = torch.eye(torch.Size(shape).numel(), dtype=weight.dtype).view(-1, *shape)
    zero = torch.zeros(module.out_channels, dtype=weight.dtype)
    columns = torch.func.functional_call(module, {"weight": weight, "bias": zero}, basis)
    return torch.linalg.matrix_norm(columns.flatten(1), 2)


@APIS
@pytest.mark.parametrize("kind", CONVOLUTIONS)
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_input_size_normalizes_the_true_operator(apply, kind):
    make, size = CONVOLUTIONS[kind]
    module = make().double()
    plain, original = copy.deepcopy(module), module.weight
    with ddpnorm.use_backend("native"):  # this option has no kernel by design
        apply(module, input_size=size, target=0.7)
        ddpnorm.recalibrate(module, [])
        actual = weight_of(
            module, torch.ones(1, module.in_channels, *[9] * (original.dim() - 2)).double()
        )
    expected = original * 0.7 / operator_norm(plain, original, size)
    assert_same(actual, expected, 1e-8)
    assert_same(*(torch.autograd.grad(w.sin().sum(), original) for w in (actual, expected)), 1e-4)


@APIS
def test_training_alone_converges_on_the_operator_norm(apply):
    module = nn.Conv2d(3, 3, 3, padding=1).double()
    plain, input = copy.deepcopy(module), torch.ones(1, 3, 4, 4, dtype=torch.float64)
    matrix_only = apply(copy.deepcopy(module), n_power_iterations=100)
    apply(module, input_size=(4, 4), n_power_iterations=20)
    for _ in range(20):
        module(input), matrix_only(input)
    assert operator_norm(plain, weight_of(module, input), (4, 4)).item() == pytest.approx(1, 1e-4)
    assert operator_norm(plain, weight_of(matrix_only, input), (4, 4)) > 1.2


@APIS
@pytest.mark.parametrize(
    ("module", "options", "exception"),
    [
        (nn.Linear(3, 3), {"target": 0}, ValueError),
        (nn.Linear(3, 3), {"target": float("inf")}, ValueError),
        (nn.Linear(3, 3), {"clip": 0.9}, TypeError),
        (nn.Linear(3, 3), {"input_size": (4,)}, ValueError),
        (nn.Conv2d(3, 3, 3), {"input_size": (4,)}, ValueError),
        (nn.Conv2d(3, 3, 3), {"input_size": (4, 0)}, ValueError),
        (nn.Conv2d(3, 3, 3), {"input_size": (4, 2)}, ValueError),
    ],
)
def test_a_bad_option_is_named(apply, module, options, exception):
    with pytest.raises(exception, match=next(iter(options))):
        apply(module, **options)
    assert list(module.state_dict()) == ["weight", "bias"]
