"""Other projects' models, after one convert(), against themselves on torch's layers in float64."""

import copy
import pickle

import pytest
import torch
from torch import nn

import ddpnorm

from ..distributed.test_frameworks import describe_this_rank
from ..ranks import run_ranks
from ..support import assert_same, error, randomize

pytestmark = pytest.mark.outside_models


def step(model, call):
    torch.manual_seed(1)
    output = call(model)
    output.sin().sum().backward()
    grads = [p.grad.flatten() for p in model.parameters() if p.grad is not None]
    state = [buffer.flatten().double() for buffer in model.buffers()]
    return output, torch.cat(grads), torch.cat(state)


def errors(actual, expected):
    return [error(a, b) for a, b in zip(actual, expected, strict=True)]


@pytest.fixture
def float64():
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


def test_a_checkpointed_dgmr_generator(float64):
    from dgmr import DGMR

    torchs = DGMR(
        forecast_steps=2, output_shape=64, latent_channels=288, context_channels=96
    ).generator
    model, checkpointed_torchs = ddpnorm.convert(copy.deepcopy(torchs)), copy.deepcopy(torchs)
    radar = torch.rand(2, 4, 1, 64, 64, requires_grad=True)

    def checkpointed(generator):  # as DGMR's training step does
        return torch.utils.checkpoint.checkpoint(generator, radar, use_reentrant=False)

    expected = step(torchs, lambda generator: generator(radar))
    with ddpnorm.use_backend("native"):
        assert max(errors(step(model, checkpointed), expected)) < 1e-8
    assert errors(step(checkpointed_torchs, checkpointed), expected)[1] > 1e-3


def torchvision_resnet():
    import torchvision

    return torchvision.models.resnet18(num_classes=5)


def timm_resnet():
    import timm

    return timm.create_model("resnetv2_50", num_classes=5, layers=[1, 1, 1, 1])


@pytest.mark.parametrize("make", [torchvision_resnet, timm_resnet])
def test_a_resnet(float64, make):
    torchs, input = make(), torch.randn(3, 3, 64, 64)
    model = ddpnorm.convert(copy.deepcopy(torchs))
    norms = [m for m in model.modules() if hasattr(m, "running_mean")]
    assert norms and all(type(m).__module__.startswith("ddpnorm") for m in norms)
    if make is timm_resnet:
        model.set_grad_checkpointing()
    for training in (True, False):
        with ddpnorm.use_backend("native"):
            actual = step(model.train(training), lambda m: m(input))
        assert max(errors(actual, step(torchs.train(training), lambda m: m(input)))) < 1e-10


@pytest.mark.parametrize(
    ("options", "fused"),
    [
        ({}, True),
        ({"act_layer": nn.SiLU}, True),
        ({"act_layer": nn.LeakyReLU, "act_kwargs": {"negative_slope": 0.3}}, True),
        ({"apply_act": False, "affine": False}, True),
        ({"act_layer": nn.GELU}, True),
        ({"act_layer": nn.ELU}, False),
        ({"drop_layer": nn.Dropout}, False),
    ],
)
def test_timms_layer_is_fused_where_that_is_exact(float64, options, fused):
    from timm.layers import BatchNormAct2d

    torchs, input = randomize(BatchNormAct2d(3, **options)).eval(), torch.randn(4, 3, 2, 2)
    layer = pickle.loads(pickle.dumps(ddpnorm.convert(copy.deepcopy(torchs))))
    assert isinstance(layer, BatchNormAct2d) and isinstance(layer, ddpnorm.BatchNormAct2d) == fused
    assert_same((layer(input), layer.state_dict()), (torchs(input), torchs.state_dict()))
    assert_same(torch.compile(layer, backend="aot_eager", fullgraph=True)(input), torchs(input))
    for each in (layer, torchs):
        each.act.register_forward_hook(lambda module, inputs, output: output + 1)
    assert_same(layer(input), torchs(input))
    layer.act = torchs.act = nn.Tanh()
    assert_same(layer(input), torchs(input))


TIMM_FAMILIES = [
    "test_efficientnet",
    "test_byobnet",
    "test_resnet",
    "mobilenetv2_035",
    "mobilenetv3_small_050",
    "regnetx_002",
    "ghostnet_050",
    "mobilevit_xxs",
]


def _timm_families(rank):
    import timm
    import timm.utils

    torch.set_default_dtype(torch.float64)
    for name in TIMM_FAMILIES:
        torch.manual_seed(0)
        torchs, input = timm.create_model(name, num_classes=3), torch.randn(4, 3, 64, 64)
        model = copy.deepcopy(torchs)
        if name == TIMM_FAMILIES[0]:
            model = timm.layers.convert_sync_batchnorm(model)
        types = list(map(type, model.modules()))
        ddpnorm.convert(model, sync=True)
        with ddpnorm.use_backend("native"):
            model(input.chunk(2)[rank])
        torchs(input)
        assert_same(model.state_dict(), torchs.state_dict(), 1e-8)

        frozen = copy.deepcopy(model)
        timm.utils.freeze(frozen)
        before = copy.deepcopy(frozen.state_dict())
        frozen(input)
        assert_same(frozen.state_dict(), before, 0)

        assert list(map(type, ddpnorm.revert(model, sync=False).modules())) == types
        assert b"ddpnorm" not in pickle.dumps(model)


def test_timms_families_synchronize_freeze_and_revert():
    run_ranks(2, _timm_families)


def _dgmr_under_its_trainer(rank):
    import pytorch_lightning
    from dgmr import DGMR

    describe_this_rank(rank, elastic=True)
    torch.manual_seed(0)
    sizes = {"output_shape": 128, "latent_channels": 288, "context_channels": 96}
    model = DGMR(forecast_steps=2, generation_steps=1, **sizes)
    before = copy.deepcopy(model.state_dict())
    torch.manual_seed(rank)
    pytorch_lightning.Trainer(
        strategy=ddpnorm.pytorch_lightning.DDPStrategy(),
        accelerator="cpu",
        devices=2,
        sync_batchnorm=True,
        max_epochs=1,
        limit_val_batches=0,
        barebones=True,
    ).fit(model, iter([(torch.rand(1, 4, 1, 128, 128), torch.rand(1, 2, 1, 128, 128))]))
    ddpnorm.check_replicas(model)
    moved = {n.split(".")[0] for n, p in model.named_parameters() if not p.equal(before[n])}
    assert {"discriminator", "sampler"} <= moved
    assert all(parameter.isfinite().all() for parameter in model.parameters())


def test_a_dgmr_step_on_two_ranks():
    run_ranks(2, _dgmr_under_its_trainer, group_timeout=300, timeout=580)


def test_frozen_batch_norm_is_torchvisions(float64):
    from torchvision.ops import FrozenBatchNorm2d

    torchs, layer = randomize(FrozenBatchNorm2d(3, 0.1)), ddpnorm.FrozenBatchNorm2d(3, 0.1)
    layer.load_state_dict(torchs.state_dict())
    input = torch.randn(2, 3, 4, 4)
    assert_same((layer(input), layer.state_dict()), (torchs(input), torchs.state_dict()))
    assert repr(layer) == repr(torchs)
