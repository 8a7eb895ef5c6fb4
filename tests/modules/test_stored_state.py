"""What was stored with any release still loads.

The files in tests/stored are never rewritten. A release that changes a format adds its own:

    python -m tests.modules.test_stored_state NAME
"""

import copy
import io
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as distributed_checkpoint
from torch import nn
from torch.optim.swa_utils import AveragedModel
from torch.utils.checkpoint import checkpoint

import ddpnorm

from ..ranks import run_ranks
from ..stored.classes import Centered, Rectified
from ..support import (
    assert_identical,
    assert_same,
    images,
    randomize,
    small_network,
    torchs_network,
)

STORED = Path(__file__).parents[1] / "stored"


def picklable_layers():
    """Torch refuses to pickle a parametrized module, so that kind is left out."""
    return nn.Sequential(
        ddpnorm.spectral_norm(nn.Conv2d(3, 3, 1)),
        ddpnorm.spectral_norm(
            nn.Conv2d(3, 3, 3, padding=1), target=0.5, clip=True, input_size=(5, 5)
        ),
        randomize(ddpnorm.BatchNorm2d(3, momentum=None)),
        randomize(ddpnorm.SyncBatchNorm(3)),
        randomize(ddpnorm.BatchNormAct2d(3, activation="leaky_relu", negative_slope=0.3)),
        randomize(ddpnorm.FrozenBatchNorm2d(3)),
        randomize(ddpnorm.ConditionalBatchNorm2d(3, 2)),
        ddpnorm.convert(nn.LazyBatchNorm3d()),
        randomize(ddpnorm.BatchNorm1d(3, bias=False)),
    ).double()


def call_layers(layers, input):
    hidden = layers[6](layers[:6](input), input[:, :2, 0, 0])
    return layers[8](layers[7](hidden[..., None]).flatten(2))


def protected():
    return ddpnorm.protect(nn.Sequential(nn.Conv2d(3, 3, 1), Centered()).double(), sync=True)


def converted_subclasses():
    layers = Rectified(3), nn.InstanceNorm2d(3, track_running_stats=True)
    return ddpnorm.convert(randomize(nn.Sequential(*layers).double()), sync=True)


def after_cached():
    model = ddpnorm.spectral_norm(nn.Conv2d(3, 3, 1)).double()
    with ddpnorm.cached(model):
        model(images())
    return model


def wrapped():
    model = nn.Sequential(nn.Conv2d(3, 3, 1), ddpnorm.SyncBatchNorm(3)).double()
    return ddpnorm.DistributedDataParallel(model, find_unused_parameters=True, always_overlap=True)


# Stored from 0.2.0.dev0 on.
WHOLE_MODULES = [protected, converted_subclasses, after_cached]


def behavior_and_gradients(model, input):
    model.zero_grad()
    checkpoint(model.train(), input, use_reentrant=False).sin().sum().backward()
    return [p.grad for p in model.parameters()], behavior(model, nn.Module.__call__, input)


def sample_of(rank, make):
    """Return an input, the module's pickle and state_dict, and what it then computes."""
    model, file, input = make(), io.BytesIO(), images().detach()
    with torch.no_grad():
        model(images())
    torch.save(model, file)
    state = copy.deepcopy(model.state_dict())
    return input, file.getvalue(), state, behavior_and_gradients(model, input)


def behavior(model, call, input):
    """Depends on every stored number."""
    with torch.no_grad():
        return [call(model.train(training), input) for training in (False, True, False)]


def store(name):
    input = images().detach()
    models = {
        "stock": (torchs_network(), nn.Module.__call__),
        "drop_in": (small_network(), nn.Module.__call__),
        "layers": (picklable_layers(), call_layers),
    }
    record = {"input": input}  # the stored keys keep the spelling of the first release
    for key, (model, call) in models.items():
        call(model, images())
        record[key] = copy.deepcopy(model.state_dict())
        if key == "layers":
            record["pickle"] = copy.deepcopy(model)
        record[f"{key} behaviour"] = behavior(model, call, input)
    record |= {make.__name__: sample_of(0, make) for make in WHOLE_MODULES}
    with (STORED / f"{name}.pt").open("xb") as file:
        torch.save(record, file)


def store_wrapper(name):
    """Torch's own part of a wrapper's pickle doesn't open on every other release of torch."""
    release = ".".join(torch.__version__.split(".")[:2])
    with (STORED / f"{name}-wrapper-torch{release}.pt").open("xb") as file:
        torch.save(run_ranks(1, sample_of, wrapped)[0], file)


@pytest.fixture(params=["0.1.0", "0.2.0.dev0"])
def record(request):
    return torch.load(STORED / f"{request.param}.pt", weights_only=False)


@pytest.mark.parametrize("writer", ["stock", "drop_in"])
@pytest.mark.parametrize("swapped", [False, True], ids=["same_api", "other_api"])
def test_stored_checkpoints_load(record, writer, swapped):
    norms = [ddpnorm.spectral_norm, ddpnorm.parametrizations.spectral_norm]
    model = small_network(norms[::-1] if swapped else norms)
    model.load_state_dict(record[writer])
    steps = 1 if swapped else 3  # the two APIs iterate in opposite orders
    actual = behavior(model, nn.Module.__call__, record["input"])
    assert_same(actual[:steps], record[f"{writer} behaviour"][:steps])


def test_the_stored_checkpoint_of_every_layer_loads(record):
    model = picklable_layers()
    model.load_state_dict(record["layers"])
    assert_same(behavior(model, call_layers, record["input"]), record["layers behaviour"])


def test_stored_pickles_load(record):
    actual = behavior(record["pickle"], call_layers, record["input"])
    assert_same(actual, record["layers behaviour"])


def centered_gradients(model, input):
    output = (model[0](input) * model[1].center[:, None, None]).sin()
    loss = nn.functional.batch_norm(output, None, None, training=True).sin().sum()
    return list(torch.autograd.grad(loss, list(model.parameters())))


def _open_whole_module(rank, make, input, pickled, state, expected):
    unpickled, loaded = torch.load(io.BytesIO(pickled), weights_only=False), make()
    loaded.load_state_dict(state)
    if make is protected:  # the sample's own gradients are from `center` after its update
        expected = centered_gradients(loaded, input), expected[1]
    for model in (unpickled, copy.deepcopy(unpickled), loaded):
        assert [type(m) for m in model.modules()] == [type(m) for m in loaded.modules()]
        assert_same(behavior_and_gradients(model, input), expected)


@pytest.mark.parametrize("record", ["0.2.0.dev0"], indirect=True)
@pytest.mark.parametrize("make", WHOLE_MODULES)
def test_stored_whole_modules_open(record, make):
    _open_whole_module(0, make, *record[make.__name__])


def test_a_stored_wrapper_opens():
    release = "2.6" if torch.__version__ < "2.13" else "2.13"
    sample = torch.load(STORED / f"0.2.0.dev0-wrapper-torch{release}.pt", weights_only=False)
    run_ranks(1, _open_whole_module, wrapped, *sample)


def stepped(model):
    model(images())
    return model


def assert_same_model(model, other):
    input = images()
    assert_identical(*(behavior(m, nn.Module.__call__, input) for m in (model, other)))


@pytest.mark.parametrize(
    "clone", [copy.deepcopy, lambda m: AveragedModel(m, use_buffers=True).module]
)
def test_copies(clone):
    model = stepped(small_network())
    assert_same_model(clone(model), model)


def test_safetensors(tmp_path):
    from safetensors.torch import load_model, save_model

    model, loaded = stepped(small_network()), small_network()
    save_model(model, tmp_path / "model.safetensors")
    load_model(loaded, tmp_path / "model.safetensors")
    assert_same_model(loaded, model)


def _through_a_distributed_checkpoint(rank, folder):
    model = stepped(ddpnorm.convert(small_network(), sync=True))
    distributed_checkpoint.save(model.state_dict(), checkpoint_id=folder)
    loaded = ddpnorm.convert(small_network(), sync=True)
    distributed_checkpoint.load(loaded.state_dict(), checkpoint_id=folder)
    return loaded.state_dict(), model.state_dict()


def test_distributed_checkpoints(tmp_path):
    for loaded, saved in run_ranks(2, _through_a_distributed_checkpoint, tmp_path):
        assert_identical(loaded, saved)


if __name__ == "__main__":
    store(sys.argv[1])
    store_wrapper(sys.argv[1])
