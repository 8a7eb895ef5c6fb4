"""A class-conditional GAN on scikit-learn's 8x8 digits.

    torchrun --nproc-per-node 2 examples/digits_gan.py

It does what breaks torch's own layers: under torch's DDP with buffer broadcast on, it calls D(real)
and D(fake) before one backward, with spectral norm, synchronized batch norm and an R1 penalty.
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from PIL import Image
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from tqdm import trange

import ddpnorm

CLASSES, NOISE, BATCH_PER_RANK = 10, 16, 32
R1_WEIGHT = 0.05


class Generator(nn.Module):
    def __init__(self, width: int = 32) -> None:
        super().__init__()
        self.project = nn.Linear(NOISE + CLASSES, width * 4 * 4, bias=False)
        self.norm = ddpnorm.ConditionalBatchNorm2d(width, CLASSES, sync=True)
        self.draw = nn.Sequential(
            nn.ReLU(),
            nn.ConvTranspose2d(width, width, 4, stride=2, padding=1, bias=False),
            ddpnorm.BatchNormAct2d(width, sync=True),
            nn.Conv2d(width, 1, 3, padding=1),
            nn.Tanh(),
        )

    def forward(self, labels: Tensor) -> Tensor:
        classes = F.one_hot(labels, CLASSES).float()
        noise = torch.randn(len(labels), NOISE, device=labels.device)
        features = self.project(torch.cat([noise, classes], 1)).view(len(labels), -1, 4, 4)
        return self.draw(self.norm(features, classes))


class Discriminator(nn.Module):
    """Gives a score for each class, and returns that of the label."""

    def __init__(self, width: int = 32) -> None:
        super().__init__()
        self.scores = nn.Sequential(
            ddpnorm.spectral_norm(nn.Conv2d(1, width, 4, stride=2, padding=1)),
            nn.LeakyReLU(0.2),
            ddpnorm.spectral_norm(nn.Conv2d(width, 2 * width, 4, stride=2, padding=1, bias=False)),
            ddpnorm.SyncBatchNorm(2 * width),
            nn.LeakyReLU(0.2),
            nn.Flatten(),
            ddpnorm.spectral_norm(nn.Linear(2 * width * 2 * 2, CLASSES)),
        )

    def forward(self, images: Tensor, labels: Tensor) -> Tensor:
        return self.scores(images).gather(1, labels[:, None])


def train(generator: nn.Module, critic: nn.Module, data: tuple[Tensor, Tensor], steps: int) -> None:
    generator, critic = DistributedDataParallel(generator), DistributedDataParallel(critic)
    optimizers = [
        torch.optim.Adam(model.parameters(), lr=2e-3, betas=(0.5, 0.99))
        for model in (generator, critic)
    ]
    schedules = [torch.optim.lr_scheduler.LinearLR(o, 1.0, 0.05, steps) for o in optimizers]
    generator_optimizer, critic_optimizer = optimizers

    progress = trange(steps, disable=dist.get_rank() != 0, mininterval=1)
    for _ in progress:
        chosen = torch.randint(len(data[0]), (BATCH_PER_RANK,))
        real, labels = data[0][chosen].requires_grad_(), data[1][chosen]
        fake = generator(labels)

        real_score, fake_score = critic(real, labels), critic(fake.detach(), labels)
        (slope,) = torch.autograd.grad(real_score.sum(), real, create_graph=True)
        penalty = slope.square().sum((1, 2, 3)).mean()
        critic_loss = F.softplus(-real_score).mean() + F.softplus(fake_score).mean()
        critic_optimizer.zero_grad()
        (critic_loss + R1_WEIGHT * penalty).backward()
        critic_optimizer.step()

        generator_loss = F.softplus(-critic(fake, labels)).mean()
        generator_optimizer.zero_grad()
        generator_loss.backward()
        generator_optimizer.step()

        for schedule in schedules:
            schedule.step()
        progress.set_postfix(D=critic_loss.item(), G=generator_loss.item(), refresh=False)


@torch.no_grad()
def sample(generator: nn.Module, device: torch.device) -> tuple[Tensor, Tensor]:
    """A hundred images of each class, and their labels."""
    labels = torch.arange(CLASSES).repeat_interleave(100)
    images = generator.eval()(labels.to(device)).cpu()
    generator.train()
    return images, labels


def judge(classifier: LogisticRegression, images: Tensor, labels: Tensor) -> tuple[float, float]:
    """How often the classifier is at least 90% sure, and how often it names the class asked for."""
    confidence, guess = torch.tensor(classifier.predict_proba(images.flatten(1).numpy())).max(1)
    return (confidence >= 0.9).float().mean().item(), (guess == labels).float().mean().item()


def save_grid(images: Tensor, path: Path) -> None:
    """A row for each class."""
    cells = F.pad(images.view(CLASSES, -1, 8, 8)[:, :16], (1, 1, 1, 1), value=-1)
    grid = cells.transpose(1, 2).flatten(2).flatten(0, 1)
    picture = Image.fromarray(((1 - grid) * 127.5).byte().numpy())
    path.parent.mkdir(parents=True, exist_ok=True)
    picture.resize((picture.width * 5, picture.height * 5), Image.Resampling.BICUBIC).save(path)


def backend_used(device: torch.device) -> str:
    """Asking for the kernels raises wherever the default would fall back."""
    if os.environ.get("DDPNORM_BACKEND") == "reference":
        return "reference"
    try:
        with ddpnorm.use_backend("native"):
            ddpnorm.BatchNorm1d(1, device=device)(torch.zeros(2, 1, device=device))
    except RuntimeError:
        return "reference"
    return "native"


def join_ranks() -> torch.device:
    rank, ranks = int(os.environ.get("LOCAL_RANK", 0)), int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    gpus = torch.cuda.device_count()
    device = torch.device("cuda", rank % gpus) if gpus else torch.device("cpu")
    if gpus:
        torch.cuda.set_device(device)
    transport = "nccl" if gpus >= ranks else "gloo"  # NCCL needs a GPU for each rank
    if "RANK" in os.environ:
        dist.init_process_group(transport)
    else:  # run without torchrun
        dist.init_process_group(transport, store=dist.HashStore(), rank=0, world_size=1)
    return device


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a conditional GAN on 8x8 digits.")
    parser.add_argument("--steps", type=int, default=1200)
    parser.add_argument("--out", type=Path, default=Path("out"), metavar="DIR")
    args = parser.parse_args()
    device = join_ranks()

    digits = load_digits()
    images = torch.tensor(digits.images, dtype=torch.float32)[:, None] / 8 - 1
    labels = torch.tensor(digits.target)
    torch.manual_seed(0)
    generator, critic = Generator().to(device), Discriminator().to(device)
    before = sample(generator, device)
    torch.manual_seed(1 + dist.get_rank())
    train(generator, critic, (images.to(device), labels.to(device)), args.steps)
    ddpnorm.check_replicas(nn.ModuleList([generator, critic]))

    if dist.get_rank() == 0:
        after = sample(generator, device)
        save_grid(after[0], args.out / "samples.png")
        classifier = LogisticRegression(max_iter=1000).fit(images.flatten(1), labels)
        print(f"samples: {args.out / 'samples.png'}")
        print(f"backend: {backend_used(device)} on {device}")
        print(f"all {dist.get_world_size()} ranks agree on every parameter, gradient and buffer")
        for when, samples in (("before", before), ("after", after)):
            confident, agrees = judge(classifier, *samples)
            print(
                f"{when} training: the classifier is confident about {confident:.0%} of samples, "
                f"and agrees with the class asked for on {agrees:.0%}"
            )
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
