"""Real Lightning and Accelerate on two CPU ranks, against one process on the joined batch."""

import importlib
import os
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.utils import parameters_to_vector as flatten

import ddpnorm

from ..ranks import run_ranks
from .oracle import WIDTH, assert_close, build, descend, mlp, seeded
from .test_multitask import surgery

STEPS = 4


def gan():
    critic = nn.Sequential(
        nn.utils.spectral_norm(nn.Linear(WIDTH, 5)), nn.BatchNorm1d(5), nn.Tanh(), nn.Linear(5, 1)
    )
    generator = nn.Sequential(mlp(), nn.BatchNorm1d(WIDTH))
    return nn.ModuleDict({"generator": generator, "critic": critic, "unused": nn.Linear(1, 1)})


def batch(step, rank=None):
    """Real samples and noise: a rank's half, or the whole."""
    joined = [seeded(2 * step + i, 12, WIDTH) + torch.arange(12)[:, None] / 6 for i in (0, 1)]
    return joined if rank is None else [half.chunk(2)[rank].clone() for half in joined]


def critic_losses(nets, real, noise):
    score = nets["critic"](real.requires_grad_())
    (slope,) = torch.autograd.grad(score.sum(), real, create_graph=True)
    fake = nets["critic"](nets["generator"](noise).detach())
    return fake.sigmoid().mean() - score.sigmoid().mean(), slope.square().mean()


def generator_loss(nets, noise):
    return -nets["critic"](nets["generator"](noise)).sigmoid().mean()


def assert_same_state(model, twin):
    assert_close(dict(model.state_dict()), dict(twin.state_dict()))


def describe_this_rank(rank, elastic=False):
    """As a launcher would. The group exists already, so nothing listens on this port."""
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), GROUP_RANK="0")
    os.environ.update(WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    if elastic:
        os.environ["TORCHELASTIC_RUN_ID"] = "test"


def fit(lightning, module, rank, **options):
    trainer = lightning.Trainer(
        strategy=getattr(ddpnorm, lightning.__name__).DDPStrategy(),
        accelerator="cpu",
        devices=2,
        precision="64-true",
        sync_batchnorm=True,
        max_epochs=1,
        barebones=True,
        **options,
    )
    trainer.fit(module, iter([batch(step, rank) for step in range(STEPS)]))


def manual_optimization(lightning, rank):
    class Gan(lightning.LightningModule):
        def __init__(self, nets):
            super().__init__()
            self.nets = nets
            self.automatic_optimization = False

        def configure_optimizers(self):
            return [
                torch.optim.SGD(self.nets[n].parameters(), 0.05) for n in ("critic", "generator")
            ]

        def training_step(self, batch):
            assert type(self.trainer.model) is ddpnorm.DistributedDataParallel
            assert type(self.nets["generator"][1]) is ddpnorm.BatchNorm1d
            for_critic, for_generator = self.optimizers()
            self.zero_grad()
            adversarial, penalty = critic_losses(self.nets, *batch)
            self.manual_backward(adversarial, retain_graph=True)
            self.manual_backward(penalty)
            for_critic.step()
            with for_generator.toggle_model():
                self.manual_backward(generator_loss(self.nets, batch[1]))
                for_generator.step()

    nets, twin = build(gan)
    ddpnorm.convert(nets["generator"])  # The critic's layers are left to the strategy.
    fit(lightning, Gan(nets), rank)
    for step in range(STEPS):
        real, noise = batch(step)
        twin.zero_grad()
        sum(critic_losses(twin, real, noise)).backward()
        descend(twin["critic"])
        generator_loss(twin, noise).backward()
        descend(twin["generator"])
    assert_same_state(nets, twin)
    assert not nets["generator"][1].sync


def automatic_optimization(lightning, rank):
    class Accumulating(lightning.LightningModule):
        def __init__(self, nets):
            super().__init__()
            self.nets = nets

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.05)

        def training_step(self, batch):
            return generator_loss(self.nets, batch[1])

    nets, twin = build(gan)
    fit(lightning, Accumulating(nets), rank, accumulate_grad_batches=2)
    for step in range(STEPS):
        (generator_loss(twin, batch(step)[1]) / 2).backward()
        if step % 2:
            descend(twin)
            twin.zero_grad()
    assert_same_state(nets, twin)


def gradient_surgery(lightning, rank):
    def tasks(nets, real):
        score = nets["critic"](real)
        return [score.sigmoid().mean(), -score.tanh().mean()]

    class Surgeon(lightning.LightningModule):
        def __init__(self, nets):
            super().__init__()
            self.nets = nets
            self.automatic_optimization = False

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.05)

        def training_step(self, batch):
            self.zero_grad()
            ddpnorm.multitask_backward(tasks(self.nets, batch[0]), self)
            self.optimizers().step()

    nets, twin = build(gan)
    fit(lightning, Surgeon(nets), rank)
    parameters = list(twin["critic"].parameters())
    for step in range(STEPS):
        losses = tasks(twin, batch(step)[0])
        rows = [flatten(torch.autograd.grad(x, parameters, retain_graph=True)) for x in losses]
        twin.zero_grad()
        (flatten(parameters) @ surgery(torch.stack(rows))).backward()
        descend(twin)
    assert_same_state(nets, twin)


def under_lightning(rank, package):
    describe_this_rank(rank, elastic=True)
    for scenario in (manual_optimization, automatic_optimization, gradient_surgery):
        scenario(importlib.import_module(package), rank)


@pytest.mark.parametrize("package", ["lightning", "pytorch_lightning"])
def test_lightning_with_a_manual_gan_automatic_accumulation_and_surgery(package):
    run_ranks(2, under_lightning, package)


def two_backwards_a_step(rank, prepare, backward, local):
    """`local(net)` is the framework's no_sync."""
    nets, twin = build(gan)
    model, twin = ddpnorm.convert(nets["critic"], sync=True), twin["critic"]
    net, optimizer = prepare(model, torch.optim.SGD(model.parameters(), 0.05))
    for step in range(STEPS):
        real, fake = batch(step, rank)
        optimizer.zero_grad()
        with local(net):
            backward(net(fake).sigmoid().mean())
        score = net(real)
        backward(score.sigmoid().mean(), retain_graph=True)
        backward(score.tanh().mean())
        optimizer.step()

        real, fake = batch(step)
        twin.zero_grad()
        first, score = twin(fake).sigmoid().mean(), twin(real)
        (first + score.sigmoid().mean() + score.tanh().mean()).backward()
        descend(twin)
    assert_same_state(model, twin)
    return net


def under_fabric(rank):
    describe_this_rank(rank, elastic=True)
    from lightning import Fabric

    torch.set_default_dtype(torch.float64)  # Fabric casts outputs to it
    strategy = ddpnorm.lightning.FabricStrategy()
    fabric = Fabric(strategy=strategy, accelerator="cpu", devices=2, precision="64-true")
    fabric.launch()
    two_backwards_a_step(rank, fabric.setup, fabric.backward, fabric.no_backward_sync)


def test_fabric():
    run_ranks(2, under_fabric)


def under_our_accelerator(rank):
    describe_this_rank(rank)
    accelerator = ddpnorm.accelerate.Accelerator(cpu=True)
    net = two_backwards_a_step(rank, accelerator.prepare, accelerator.backward, accelerator.no_sync)
    assert type(net) is ddpnorm.DistributedDataParallel is not nn.parallel.DistributedDataParallel
    for owner in type(accelerator).__mro__[:2]:  # ours, and Accelerate's own
        with accelerator.no_sync(net):
            score = net(batch(0, rank)[0])
            with owner.trigger_sync_in_backward(net):
                accelerator.backward(score.sigmoid().mean())
        ddpnorm.check_replicas(net)


def test_our_accelerator():
    run_ranks(2, under_our_accelerator)


def under_accelerate(rank):
    describe_this_rank(rank)
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True)
    nets, twin = build(gan)
    model, twin = ddpnorm.convert(nets["critic"], sync=True), twin["critic"]
    net, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.05))
    assert accelerator.num_processes == dist.get_world_size()
    assert type(net) is nn.parallel.DistributedDataParallel
    for step in range(STEPS):
        real, fake = batch(step, rank)
        optimizer.zero_grad()
        accelerator.backward(net(real).sigmoid().mean() - net(fake).sigmoid().mean())
        optimizer.step()

        real, fake = batch(step)
        twin.zero_grad()
        (twin(real).sigmoid().mean() - twin(fake).sigmoid().mean()).backward()
        descend(twin)
    assert_same_state(model, twin)


def test_the_layers_work_under_accelerate():
    run_ranks(2, under_accelerate)


def test_lightning_is_optional():
    program = """
import sys

class NoLightning:
    def find_spec(self, name, *args):
        if name == "lightning":
            raise ModuleNotFoundError(name=name)

sys.meta_path.insert(0, NoLightning())
import ddpnorm
print("imported")
ddpnorm.lightning
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.stdout == "imported\n"
    assert result.stderr.endswith("ddpnorm.lightning needs Lightning: pip install lightning\n")
