"""Under other projects' code, the line is the user's, and the advice works where it says."""

import os
import re

import pytest
import torch

import ddpnorm

from ..ranks import run_ranks
from ..support import import_monai
from . import local_cases, rank_cases
from .harness import Advice, assert_caught_and_fixed
from .local_cases import kept, plain

pytestmark = pytest.mark.filterwarnings("ignore")


def _assert_own_line(report, code):
    assert re.search(rf"Line: .*test_trainers.py:\d+: .*{re.escape(code)}", report), report


@pytest.mark.slow
def test_lightning():
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self, advice, call):
            super().__init__()
            self.net, self.call = local_cases.network(), call
            if advice.says("apply this to `self`"):
                advice.prepare(self)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)

        def training_step(self, batch):
            return self.call(self.net, batch).sin().sum()

    def fit(module):
        quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar"], False)
        trainer = lightning.Trainer(accelerator="cpu", max_epochs=1, precision="64-true", **quiet)
        trainer.fit(module, torch.utils.data.DataLoader(torch.randn(24, 4), 8))
        return module.state_dict()

    def case(advice):
        return fit(Module(advice, kept)), lambda: fit(Module(Advice(), plain))

    report = assert_caught_and_fixed(case, "net.0 (Linear) in Module")
    _assert_own_line(report, "self.call(self.net, batch)")


def _accelerate(rank):
    import accelerate

    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    os.environ.update(MASTER_ADDR="127.0.0.1", ACCELERATE_USE_CPU="1")

    def case(advice):
        names = {"accelerator": accelerate.Accelerator(), "ddpnorm": ddpnorm}
        exec("".join(line for line in advice.lines if line.startswith("accelerator =")), names)
        accelerator, model = names["accelerator"], rank_cases.linear()
        model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1))
        for step in rank_cases.STEPS:
            optimizer.zero_grad()
            output = model(rank_cases.batch(step)).sin() / 2
            accelerator.backward(output[:, 0].mean(), retain_graph=True)
            accelerator.backward(output[:, 1].mean())
            optimizer.step()
        return [p.detach() for p in model.parameters()], rank_cases.alone(rank_cases.linear)

    return assert_caught_and_fixed(case, "differ between ranks")


@pytest.mark.slow
def test_accelerate():
    _assert_own_line(run_ranks(2, _accelerate)[0], "optimizer.step()")


@pytest.mark.outside_models
def test_monais_vqvae():
    def run(model, call):
        def step():
            image, loss = call(model, torch.randn(2, 1, 16, 16).float())
            (image.square().mean() + loss).backward()

        return local_cases.train(model, step)

    def make():
        vqvae = import_monai().networks.nets.VQVAE
        return vqvae(2, 1, 1, (4, 4, 4), 1, 4, num_embeddings=8, embedding_dim=4).float()

    def case(advice):
        return run(advice.prepare(make()), kept), lambda: run(make(), plain)

    assert_caught_and_fixed(case, "quantizer.embedding (Embedding)", "after weight changed")
