"""recalibrate(), against statistics of the joined activations."""

import copy

import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import ddpnorm

from ..ranks import run_ranks
from ..support import SPECTRAL_APIS, assert_identical, assert_same, snapshot, textbook_batch_norm
from .hand_written import BigGanLike, CallsTheFunction, OverTime


def batches(*sizes):
    generator = torch.Generator().manual_seed(7)
    return [
        torch.randn(size, 3, 4, dtype=torch.float64, generator=generator) * (1 + i) + i
        for i, size in enumerate(sizes)
    ]


def network(cls=ddpnorm.BatchNorm1d):
    return nn.Sequential(cls(3), nn.Dropout(), nn.Softplus(), cls(3)).double()


def assert_pooled(model, data):
    """In the pass, each batch is normalized by itself, and dropout is off."""
    hidden = [nn.functional.softplus(textbook_batch_norm(batch)) for batch in data]
    for layer, inputs in ((model[0], data), (model[3], hidden)):
        expected = torch.var_mean(torch.cat(inputs), (0, 2))
        assert_same((layer.running_var, layer.running_mean), expected)
        assert layer.num_batches_tracked == len(data)


@pytest.mark.parametrize("cls", [ddpnorm.BatchNorm1d, nn.BatchNorm1d], ids=["ours", "torchs"])
def test_statistics_are_pooled_exactly_and_modes_restored(device, cls):
    model, data = network(cls).to(device), batches(5, 1, 9)
    model[3].eval()
    before = [(module.training, list(module.buffers())) for module in model.modules()]
    first, second, third = (batch.to(device) for batch in data)
    ddpnorm.recalibrate(model, iter([first, (second, "label"), [third]]))
    assert_pooled(model, data)
    for module, (training, buffers) in zip(model.modules(), before, strict=True):
        assert module.training == training and not module._forward_hooks
        assert all(a is b for a, b in zip(module.buffers(), buffers, strict=True))


def test_masks_variants_and_layers_that_are_not_reached():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.masked, self.unused = ddpnorm.BatchNorm2d(3), ddpnorm.BatchNorm2d(3)
            self.fused, self.frozen = ddpnorm.BatchNormAct2d(3), ddpnorm.FrozenBatchNorm2d(3)
            self.conditional = ddpnorm.ConditionalBatchNorm2d(3, 3)

        def forward(self, input):
            self.masked(input, mask=input[:, 0] > 0), self.frozen(input)
            return self.fused(input, input), self.conditional(input, input[:, :, 0, 0])

    model, data = Model().double(), [batch[..., None] for batch in batches(4, 6)]
    ddpnorm.recalibrate(model, data)
    values = torch.cat(data).movedim(1, -1).flatten(0, 2)
    real = values[values[:, 0] > 0]
    for layer, seen in ((model.masked, real), (model.fused, values), (model.conditional, values)):
        assert_same((layer.running_var, layer.running_mean), torch.var_mean(seen, 0))
    assert model.unused.running_var.tolist() == model.frozen.running_var.tolist() == [1, 1, 1]


@pytest.mark.parametrize("apply", [apply for pair in SPECTRAL_APIS.values() for apply in pair])
@pytest.mark.parametrize("damage", ["untrained", "averaged", "zero"])
def test_spectral_norms_converge(apply, damage):
    model = apply(nn.Linear(60, 50))
    model.load_state_dict(model.state_dict())  # or else our hook would make up for its vectors
    if damage == "averaged":
        ema = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.5), use_buffers=True)
        for _ in range(3):
            ema.update_parameters(apply(nn.Linear(60, 50)))
        model = ema.module
    elif damage == "zero":
        torch._foreach_zero_(list(model.buffers()))

    def norm():
        model.eval()(torch.ones(60))
        return torch.linalg.matrix_norm(model.weight.nan_to_num(0, 0, 0), 2).item()

    if damage == "averaged":
        assert norm() > 1.5
    ddpnorm.recalibrate(model, [])
    assert norm() == pytest.approx(1, abs=1e-4)


def test_vectors_converge_before_the_statistics_are_taken():
    conv = ddpnorm.spectral_norm(nn.Conv1d(3, 3, 1, bias=False).double())
    model, data = nn.Sequential(conv, ddpnorm.BatchNorm1d(3).double()), batches(4)
    ddpnorm.recalibrate(model, data)
    weight = conv.weight_orig[..., 0]
    hidden = weight / torch.linalg.matrix_norm(weight, 2) @ data[0]
    assert_same(model[1].running_var, hidden.var((0, 2)))


def interrupted():
    yield from batches(4)
    raise KeyboardInterrupt


@pytest.mark.parametrize(
    ("data", "exception", "message"),
    [
        (interrupted, KeyboardInterrupt, None),
        (lambda: [*batches(4), torch.ones(2, 5, 4).double()], RuntimeError, "channels"),
        (lambda: [*batches(4), batches(4)[0] * torch.inf], ValueError, "not finite"),
        (list, ValueError, "expected batches"),
    ],
    ids=["interrupt", "bad_batch", "overflow", "none"],
)
def test_a_failure_changes_nothing(data, exception, message):
    model = nn.Sequential(ddpnorm.spectral_norm(nn.Conv1d(3, 3, 1)).double(), network())
    before = snapshot(model)
    with pytest.raises(exception, match=message):
        ddpnorm.recalibrate(model, data())
    assert_identical(model.state_dict(), before)
    assert all(module.training for module in model.modules())


def test_progress_is_shown_on_request(capsys):
    ddpnorm.recalibrate(network(), batches(2, 2))
    assert capsys.readouterr().err == ""
    ddpnorm.recalibrate(network(), batches(2, 2), progress=True)
    assert capsys.readouterr().err.endswith("2/2 batches\n")


def _uneven_ranks(rank):
    model, data = network(ddpnorm.SyncBatchNorm), batches(5, 2, 3, 7)
    ddpnorm.recalibrate(nn.parallel.DistributedDataParallel(model), [data[:3], [], data[3:]][rank])
    after = copy.deepcopy(model)
    with pytest.raises(RuntimeError, match=r"shape" if rank == 1 else r"failed on ranks \[1\]"):
        ddpnorm.recalibrate(model, [data[0][:, :2] if rank == 1 else data[0]])
    assert_identical(model.state_dict(), after.state_dict())
    return model


def test_ranks_may_hold_different_numbers_of_batches_and_fail_together():
    models = run_ranks(3, _uneven_ranks)
    assert_pooled(models[0], batches(5, 2, 3, 7))
    for model in models[1:]:
        assert_identical(model.state_dict(), models[0].state_dict())


def test_a_layer_with_no_channels_is_passed_over(device):
    class Pruned(nn.Module):
        def __init__(self):
            super().__init__()
            self.empty, self.full = ddpnorm.BatchNorm1d(0), ddpnorm.BatchNorm1d(2)

        def forward(self, input):
            return self.empty(input[:, :0]), self.full(input)

    model, input = Pruned().to(device), torch.randn(5, 2, device=device)
    ddpnorm.recalibrate(model, [input])
    assert model.empty.running_mean.shape == (0,)
    torch.testing.assert_close(model.full.running_var, input.var(0))


def _in_groups_of_one(rank):
    groups = [torch.distributed.new_group([each]) for each in range(2)]
    wrapped = ddpnorm.DistributedDataParallel(ddpnorm.BatchNorm1d(1), process_group=groups[rank])
    means = []
    for shift, model in enumerate((wrapped, wrapped.module)):
        ddpnorm.recalibrate(model, [torch.tensor([[0.0], [2.0]]) + 100 * rank + shift])
        means.append(wrapped.module.running_mean.item())
    return means


def test_it_keeps_to_the_wrappers_group():
    assert run_ranks(2, _in_groups_of_one) == [[1, 2], [101, 102]]


def test_a_forward_for_batches_of_any_form():
    layer = ddpnorm.BatchNorm1d(2).double()
    input, mask = torch.randn(6, 2, 5, dtype=torch.float64), torch.rand(6, 5) > 0.4
    batches = [{"input": x, "mask": m} for x, m in zip(input.chunk(2), mask.chunk(2), strict=True)]
    ddpnorm.recalibrate(layer, batches, forward=lambda model, batch: model(**batch))
    real = input.transpose(1, 2)[mask]
    assert_same((layer.running_mean, layer.running_var), (real.mean(0), real.var(0)))


@pytest.mark.parametrize("change", [lambda layer: layer, ddpnorm.convert], ids=["torchs", "ours"])
@pytest.mark.parametrize("cls", [OverTime, CallsTheFunction])
def test_a_subclass_gets_the_statistics_of_what_it_normalizes(cls, change):
    layer, input = change(cls(3).double()), torch.randn(4, 5, 3, dtype=torch.float64)
    ddpnorm.recalibrate(layer, input.chunk(2))
    assert_same((layer.running_mean, layer.running_var), (input.mean((0, 1)), input.var((0, 1))))


def test_other_state_is_named():
    model = nn.Sequential(ddpnorm.spectral_norm(nn.Linear(3, 3)), nn.BatchNorm1d(3), BigGanLike())
    with pytest.warns(UserWarning, match=r"up to date: 2 \(BigGanLike\)$"):
        ddpnorm.recalibrate(model, [torch.randn(4, 3)])
