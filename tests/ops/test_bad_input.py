"""Bad input gets torch's type of exception, a message with both sides, and changes nothing."""

import copy

import pytest
import torch
from torch import nn

import ddpnorm

from .. import backends
from ..support import SPECTRAL_APIS, assert_identical, snapshot


def raised_by(work):
    with pytest.raises(Exception) as caught:
        work()
    return caught.type


def real_state(module):
    return {name: value for name, value in snapshot(module).items() if not value.is_meta}


@pytest.mark.parametrize("training", [True, False], ids=["train", "eval"])
@pytest.mark.parametrize(
    ("input", "message"),
    [
        (torch.ones(2, 3, 4), r"4D input \(got 3D"),
        (torch.ones(2, 5, 4, 4), r"shape \(5,\).* got \(3,\)"),
        (torch.ones(2, 1, 4, 4), r"shape \(1,\).* got \(3,\)"),
        (torch.ones(2, 3, 4, 4).double(), r"torch.float64.* got torch.float32"),
        (torch.ones(2, 3, 4, 4).long(), r"floating-point .* got torch.int64"),
        (torch.ones(2, 3, 4, 4).cfloat(), r"floating-point .* got torch.complex64"),
        (torch.ones(2, 3, 4, 4).to_sparse(), r"dense .* got torch.sparse_coo"),
        (torch.ones(2, 3, 4, 4, device="meta"), r"device meta.* got cpu"),
    ],
    ids=["dims", "more", "fewer", "double", "long", "complex", "sparse", "device"],
)
def test_batch_norm_input(training, input, message):
    module, torchs = ddpnorm.BatchNorm2d(3).train(training), nn.BatchNorm2d(3).train(training)
    before = snapshot(module)
    with pytest.raises(raised_by(lambda: torchs(input)), match=message):
        module(input)
    assert_identical(module.state_dict(), before)


def test_one_value_per_channel():
    module = ddpnorm.BatchNorm2d(3)
    with pytest.raises(ValueError, match="more than 1 value per channel"):
        module(torch.ones(1, 3, 1, 1))
    assert module.num_batches_tracked == 0
    assert module.eval()(torch.ones(1, 3, 1, 1)).shape == (1, 3, 1, 1)


DAMAGE = {
    "short": lambda tensor: tensor[:2],
    "double": lambda tensor: tensor.double(),
    "half": lambda tensor: tensor.half(),
    "device": lambda tensor: tensor.to("meta"),
}


def damage(module, name, how):
    *path, name = name.split(".")
    owner = module.get_submodule(".".join(path))
    tensor = getattr(owner, name)
    changed = DAMAGE[how](tensor.detach())
    setattr(owner, name, nn.Parameter(changed) if isinstance(tensor, nn.Parameter) else changed)


@pytest.mark.parametrize("how", DAMAGE)
@pytest.mark.parametrize("name", ["weight", "bias", "running_mean", "running_var"])
def test_batch_norm_state(name, how):
    module = ddpnorm.BatchNorm1d(3)
    damage(module, name, how)
    before = real_state(module)
    with pytest.raises(RuntimeError, match=f"expected {name} to .* but got"):
        module(torch.randn(4, 3))
    assert_identical(real_state(module), before)


@pytest.mark.parametrize(
    ("name", "value", "exception"),
    [
        ("num_batches_tracked", torch.zeros(0, dtype=torch.long), RuntimeError),
        ("num_batches_tracked", torch.zeros((), device="meta", dtype=torch.long), RuntimeError),
        ("running_mean", torch.zeros(3, requires_grad=True), RuntimeError),
        ("running_mean", None, ValueError),
        ("eps", -1.0, ValueError),
    ],
)
def test_batch_norm_attributes(name, value, exception):
    module = ddpnorm.BatchNorm1d(3)
    setattr(module, name, value)
    with pytest.raises(exception, match=f"expected {name}"):
        module(torch.randn(4, 3))
    assert module.running_var.tolist() == [1, 1, 1]


@pytest.mark.parametrize("how", DAMAGE)
@pytest.mark.parametrize("api", SPECTRAL_APIS)
@pytest.mark.parametrize("vector", ["u", "v"])
def test_spectral_norm_state(api, vector, how):
    module = SPECTRAL_APIS[api][0](nn.Linear(5, 4))
    damage(module, next(k for k in module.state_dict() if k.endswith(f"_{vector}")), how)
    before = real_state(module)
    with pytest.raises(RuntimeError, match=f"expected {vector} to .* but got"):
        module(torch.randn(2, 5))
    assert_identical(real_state(module), before)


@pytest.mark.parametrize("api", SPECTRAL_APIS)
@pytest.mark.parametrize(
    ("make", "options"),
    [
        (lambda: nn.Linear(3, 4), {"name": "gain"}),
        (lambda: nn.Linear(3, 4), {"dim": 2}),
        (lambda: nn.Linear(3, 4), {"n_power_iterations": 0}),
        (lambda: nn.Linear(3, 4, bias=False), {"name": "bias"}),
        (lambda: nn.LazyLinear(4), {}),
    ],
    ids=["name", "dim", "iterations", "none", "lazy"],
)
def test_spectral_norm_arguments(api, make, options):
    ours, torchs = SPECTRAL_APIS[api]
    module = make()
    keys, cls = list(module.state_dict()), type(module)
    with pytest.raises(raised_by(lambda: torchs(make(), **options))):
        ours(module, **options)
    assert list(module.state_dict()) == keys and type(module) is cls


@backends.on(backends.ONE_OF_EACH[1:])
@pytest.mark.parametrize("resized", [True, False], ids=["size", "type"])
@pytest.mark.parametrize(("kind", "victim"), [("batch", 0), ("batch", 1), ("spectral", 0)])
def test_a_saved_tensor_that_comes_back_changed_reaches_no_kernel(device, kind, victim, resized):
    linear = ddpnorm.parametrizations.spectral_norm(nn.Linear(3, 4, device=device))
    norm, saved = ddpnorm.BatchNorm1d(3, device=device), []

    def spoil(tensor):  # a batch norm's kernels take its weight in any floating type
        return tensor.flatten()[:1] if resized else tensor.cfloat() if victim else tensor.half()

    def pack(tensor):
        saved.append(None)
        return spoil(tensor) if len(saved) - 1 == victim else tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        output = norm(torch.randn(4, 3, device=device)) if kind == "batch" else linear.weight
    with pytest.raises(RuntimeError, match="changed between forward and backward"):
        output.sum().backward()


@backends.on(backends.ONE_OF_EACH[1:])
@pytest.mark.parametrize("offset", [0, 2])
def test_freed_storage_reaches_no_kernel(device, offset):
    module = ddpnorm.BatchNorm1d(3, device=device)
    module.weight.data = torch.ones(5, device=device)[offset:][:3]
    before = copy.deepcopy(list(module.buffers()))
    module.weight.untyped_storage().resize_(0)  # as FSDP does between uses
    with pytest.raises(RuntimeError, match="storage has been freed"):
        module(torch.randn(4, 3, device=device))
    assert_identical(list(module.buffers()), before)
