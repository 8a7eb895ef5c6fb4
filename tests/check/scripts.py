"""Training scripts. `python scripts.py NAME [mended]` runs one, with the fix that check names."""

import copy
import os
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import ddpnorm


def network():
    first = nn.utils.spectral_norm(nn.Linear(4, 4))
    return nn.Sequential(first, nn.BatchNorm1d(4), nn.Tanh(), nn.Dropout(0.1), nn.Linear(4, 1))


def data():
    return torch.randn(8, 4) + (dist.get_rank() if dist.is_initialized() else 0)


def train(model, step, steps=3):
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for _ in range(steps):
        optimizer.zero_grad()
        step()
        optimizer.step()


class Scaled(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.register_buffer("scale", torch.ones(4))

    def forward(self, x):
        self.scale.data.lerp_(x.detach().abs().mean(0), 0.5)
        return super().forward(x) * self.scale


def rewritten(mended):
    model = ddpnorm.convert(network()) if mended else network()
    train(model, lambda: checkpoint(model, data(), use_reentrant=False).sum().backward())


def rewritten_by_hand(mended):
    model = nn.Sequential(Scaled())
    model = ddpnorm.protect(model) if mended else model
    train(
        model,
        lambda: checkpoint(model, data().requires_grad_(), use_reentrant=True).sum().backward(),
    )


def overwritten(mended):
    model = ddpnorm.convert(network()) if mended else network()
    train(model, lambda: (model[1].eval()(data()) * model[1].train()(data())).sum().backward())


def overwritten_by_hand(mended):
    model = nn.Sequential(Scaled())
    model = ddpnorm.protect(model) if mended else model
    train(model, lambda: (model(data()) - model(data())).sum().backward())


def overwritten_loudly(mended):
    model = ddpnorm.convert(network()) if mended else network()
    train(model, lambda: model(data()).sum().backward())
    (model.eval()(data()) - model.train()(data())).sum().backward()


def overwritten_before_recomputing(mended):
    model = ddpnorm.convert(network()) if mended else network()
    output = checkpoint(model[1].eval(), data(), use_reentrant=False)
    model[1].train()(data())
    model[1].eval()
    output.square().sum().backward()


def not_finite(mended):
    model = ddpnorm.convert(network()) if mended else network()
    model(data() / 0)


def stalled(mended):
    model = nn.Sequential(nn.BatchNorm1d(4, momentum=0.001)).bfloat16()
    if mended:
        model[0].float()
    train(model, lambda: model(data().bfloat16() / 2).sum().backward(), steps=8)


def stale(mended):
    model = network()
    average = copy.deepcopy(model).eval()
    train(model, lambda: model(data()).sum().backward())
    for mean, parameter in zip(average.parameters(), model.parameters(), strict=True):
        mean.detach().lerp_(parameter.detach(), 0.5)
    if mended:
        ddpnorm.recalibrate(average, [data()])
    average(data())


def idle_hook(mended):
    model = nn.MultiheadAttention(4, 1)
    (ddpnorm.parametrizations.spectral_norm if mended else nn.utils.spectral_norm)(model.out_proj)
    train(model, lambda: model(data(), data(), data())[0].sum().backward())


def healthy(_):
    """A GAN with an unused head, accumulation, a copied average, and a checkpoint of no state."""
    generator, critic, average = network(), network(), network().eval()
    critic.add_module("spare", nn.Identity())
    critic.spare.head = nn.utils.spectral_norm(nn.Linear(1, 1))
    models = nn.ModuleList([generator, critic])

    def step():
        for _ in range(2):
            fake = checkpoint(nn.Tanh(), generator(data()), use_reentrant=False) + data()
            score = critic(real := data().requires_grad_())
            (slope,) = torch.autograd.grad(score.sum(), real, create_graph=True)
            (F.softplus(critic(fake) - score).mean() + slope.square().mean()).backward()
        average.load_state_dict(generator.state_dict())
        average(data())

    train(models, step)
    print("result", float(critic.eval()(data()).detach().sum()), float(torch.rand(1)))


# For two ranks.


def diverged(mended):
    wrapper = ddpnorm.DistributedDataParallel if mended else DistributedDataParallel
    model = wrapper(nn.Sequential(nn.Linear(4, 2)))

    def step():
        output = model(data())
        output[:, 0].sum().backward(retain_graph=True)
        output[:, 1].sum().backward()

    train(model, step)


class Heads(nn.Module):
    def __init__(self, sync=False):
        super().__init__()
        self.body = nn.Linear(4, 4)
        self.left, self.right = (ddpnorm.BatchNorm1d(4, sync=sync) for _ in range(2))

    def forward(self, x, *names):
        return [getattr(self, name)(self.body(x)) for name in names]


def unused(mended):
    model = (ddpnorm.DistributedDataParallel if mended else DistributedDataParallel)(Heads())
    train(model, lambda: model(data(), "left")[0].sum().backward())


def broadcast(mended):
    """Between a forward and its backward, the next forward brings in rank 0's statistics."""
    inner = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
    model = DistributedDataParallel(ddpnorm.convert(inner) if mended else inner)
    model(data()).sum().backward()
    model.require_forward_param_sync = False
    first = model.eval()(data())
    (first * model(data())).sum().backward()


def real_and_fake(mended):
    inner = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
    model = DistributedDataParallel(inner)
    train(model, lambda: (model(data()) * model(data())).sum().backward())


def _disagreeing(mended, step):
    model = ddpnorm.DistributedDataParallel(Heads(sync=not mended))
    train(model, lambda: step(model, dist.get_rank()).square().sum().backward())


def another_layer(mended):
    _disagreeing(mended, lambda model, rank: model(data(), ("left", "right")[rank])[0])


def another_order(mended):
    orders = [("left", "right"), ("right", "left")]
    _disagreeing(mended, lambda model, rank: sum(model(data(), *orders[rank])))


def another_width(mended):
    width = 4 + dist.get_rank()
    ddpnorm.BatchNorm1d(width, sync=not mended)(torch.randn(8, width))


def eval_on_one_rank(mended):
    _disagreeing(mended, lambda model, rank: model.train(rank == 0)(data(), "left")[0])


def head_left_out(mended):
    _disagreeing(mended, lambda model, rank: sum(model(data(), "left", "right")[: 1 + rank]))


def healthy_ranks(_):
    """Accumulation, a skipped step, rank-local parameters, lone validation and uneven inputs."""
    rank = dist.get_rank()
    for wrapper, sync in (
        (DistributedDataParallel, False),
        (ddpnorm.DistributedDataParallel, True),
    ):
        inner = ddpnorm.convert(network(), sync=True) if sync else network()
        inner[4].bias.data += rank
        DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(inner, ["4.bias"])
        model, scaler = wrapper(inner), torch.amp.GradScaler("cpu")
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for step in range(3):
            optimizer.zero_grad()
            with model.no_sync():
                scaler.scale(model(data()).sum()).backward()
            loss = model(data()).sum() * (torch.inf if (step, rank) == (1, 0) else 1)
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            if rank == 0:
                inner.eval()(data())
                inner.train()
        model = wrapper(ddpnorm.convert(network(), sync=sync))
        for _ in range(2):
            with model.join():
                train(model, lambda model=model: model(data()).sum().backward(), 1 + rank)


def _spawned(rank, store, mended):
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    diverged(mended)


def spawning(mended):
    torch.multiprocessing.spawn(_spawned, (os.path.abspath("store"), mended), nprocs=2)


def under_lightning(mended):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = ddpnorm.convert(network()) if mended else network()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)

        def training_step(self, batch):
            return checkpoint(self.net, batch, use_reentrant=False).sum()

        def validation_step(self, batch):
            self.net(batch)

    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(
        accelerator="cpu", devices=2, strategy="ddp", max_epochs=-1, **quiet
    )
    batches = torch.utils.data.DataLoader(torch.randn(64, 4), 8)
    trainer.fit(Module(), batches, batches)


if __name__ == "__main__":
    torch.manual_seed(0)
    globals()[sys.argv[1]](sys.argv[2:] == ["mended"])
