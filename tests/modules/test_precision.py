"""Mixed precision, sharding, the meta device and inference mode."""

import copy

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import ddpnorm

from ..ranks import run_ranks
from ..support import (
    SPECTRAL_APIS,
    assert_identical,
    assert_same,
    error,
    gradients,
    images,
    small_network,
    snapshot,
    torchs_network,
)

HALVES = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)


def assert_near_float64(output, grads, input, dtype):
    """Four layers, each of which rounds its result and its gradient."""
    exact = torchs_network()
    expected = exact(input.double())
    expected.sin().sum().backward()
    assert output.dtype == dtype
    assert error(output, expected) < 4 * torch.finfo(dtype).eps
    for name, grad in gradients(exact).items():
        assert error(grads[name], grad) < 8 * torch.finfo(dtype).eps, name


@HALVES
def test_autocast(device, dtype):
    model, input = small_network().float().to(device), images().detach().float()
    with torch.autocast(device.type, dtype):
        output = model(input.to(device))
    output.float().sin().sum().backward()
    assert_near_float64(output, gradients(model), input, dtype)
    exact = torchs_network()
    exact(input.double())
    assert error(model[0].weight_u, exact[0].weight_u) < 1e-6  # the iteration stays in float32


def test_a_loss_scaler_sees_an_overflow_and_training_goes_on(device):
    model = small_network().float().to(device)
    optimizer, scaler = (
        torch.optim.SGD(model.parameters(), 0.1),
        torch.amp.GradScaler(device.type, 4.0),
    )
    for size in (1e6, 1):
        before = snapshot(model[1])
        optimizer.zero_grad()
        with torch.autocast(device.type, torch.float16):
            output = model(images(device=device).detach().float() * size)
        scaler.scale(output.float().square().mean()).backward()
        scaler.step(optimizer)
        scaler.update()
        for name in ("weight", "running_mean", "running_var"):
            assert torch.equal(model[1].state_dict()[name], before[name]) == (size > 1)
    assert scaler.get_scale() == 2
    assert all(tensor.isfinite().all() for tensor in model.state_dict().values())


@HALVES
@pytest.mark.parametrize("buffers", ["16_bit", "float32"])
def test_16_bit_parameters(device, dtype, buffers):
    model, input = small_network().to(device, dtype), images().detach().to(dtype)
    if buffers == "float32":
        model = small_network().float().to(device)
        for parameter in model.parameters():
            parameter.data = parameter.data.to(dtype)
    types = [tensor.dtype for tensor in model.state_dict().values()]
    output = model(input.to(device))
    output.float().sin().sum().backward()
    assert_near_float64(output, gradients(model), input, dtype)
    assert [tensor.dtype for tensor in model.state_dict().values()] == types


def _sharded(rank):
    model = ddpnorm.convert(small_network().float(), sync=True)
    options = {
        "mesh": init_device_mesh("cpu", (2,)),
        "mp_policy": MixedPrecisionPolicy(torch.bfloat16, reduce_dtype=torch.float32),
    }
    for module in (model[0], model[1], model[3], model):
        fully_shard(module, **options)
    torch.manual_seed(3)
    input = images().detach().bfloat16()
    with ddpnorm.use_backend("native"):
        output = model(input.chunk(2)[rank])
        (2 * output.float().sin().sum()).backward()
    return output, {name: grad.full_tensor() for name, grad in gradients(model).items()}, input


@pytest.mark.skipif(
    not hasattr(torch.cpu.Stream, "record_event"), reason="this torch shards only on GPUs"
)
def test_fully_shard_with_bfloat16_parameters():
    (first, grads, input), (second, _, _) = run_ranks(2, _sharded)
    assert_near_float64(torch.cat([first, second]), grads, input, torch.bfloat16)


@pytest.mark.parametrize("how", ["to_empty", "assign"])
def test_built_on_the_meta_device_and_then_materialized(how):
    apply = [ours for ours, _ in SPECTRAL_APIS.values()]
    with torch.device("meta"):
        model = small_network(apply)
        assert model(torch.empty(4, 3, 5, 5, dtype=torch.float64)).shape == (4, 3, 5, 5)
    torchs, input = torchs_network(), images()
    if how == "to_empty":
        model.to_empty(device="cpu")
    model.load_state_dict(snapshot(torchs), assign=how == "assign")
    with ddpnorm.use_backend("native"):
        assert_same((model(input), model.state_dict()), (torchs(input), torchs.state_dict()))


@pytest.mark.parametrize("training", [True, False], ids=["train", "eval"])
def test_inference_mode_and_then_training(device, training):
    model, torchs, input = small_network().to(device), torchs_network(), images()
    with torch.inference_mode():
        assert_same(model.train(training)(input.to(device)), torchs.train(training)(input))
    model.train()(input.to(device)).sin().sum().backward()
    torchs.train()(input).sin().sum().backward()
    assert_same((gradients(model), model.state_dict()), (gradients(torchs), torchs.state_dict()))


def test_a_model_built_in_inference_mode(device):
    with torch.inference_mode():
        model, input = small_network().to(device), images().detach()
        assert_same(model(input.to(device)), torchs_network()(input))


def test_replicas_as_data_parallel_makes_them_update_the_original():
    model, input = ddpnorm.BatchNorm2d(3).double(), images()
    twin, replica = copy.deepcopy(model), model._replicate_for_data_parallel()
    replica.weight, replica.bias = model.weight * 1, model.bias * 1
    assert_identical((replica(input), model.state_dict()), (twin(input), twin.state_dict()))
    assert not isinstance(replica.weight, nn.Parameter)
