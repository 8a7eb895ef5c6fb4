"""What the report can say: each kind of finding, and the fixes that several of them share."""

from __future__ import annotations

from enum import IntEnum
from typing import NamedTuple

CONVERT = "model = ddpnorm.convert(model)"
PROTECT = "model = ddpnorm.protect(model)"
WRAP = "model = ddpnorm.DistributedDataParallel(model)  # in place of torch's"
RECALIBRATE = "ddpnorm.recalibrate(model, batches)"
SYNC = "ddpnorm.sync_buffers(model)"


class Harm(IntEnum):
    """The report is in this order, and then by the measured difference."""

    RESULTS = 0  # gradients or outputs are wrong
    STATE = 1  # what the model stores is wrong, though training is right
    NOTE = 2  # it may be meant


class Kind(NamedTuple):
    harm: Harm
    title: str
    effect: str


KINDS = {
    "recomputed": Kind(
        Harm.RESULTS,
        "A checkpoint's recomputation differs from its first run",
        "The gradient is that of a different function from the one that gave the loss.",
    ),
    "overwritten": Kind(
        Harm.RESULTS,
        "A buffer that a pending backward depends on was changed",
        "A later forward, or DDP's buffer broadcast, wrote to it. Torch either raises its in-place "
        "error, or computes a wrong gradient from the new value.",
    ),
    "repeated": Kind(
        Harm.RESULTS,
        "A training pass under no_grad is repeated with grad",
        "The state advances twice for each batch. If the two outputs differ, a gradient that was "
        "cached from the first pass is applied to a different function.",
    ),
    "diverged": Kind(
        Harm.RESULTS,
        "Gradients or parameters differ between ranks",
        "Each rank trains a model of its own.",
    ),
    "vectors": Kind(
        Harm.RESULTS,
        "A spectral norm's vectors differ between ranks",
        "Nothing syncs them, so the ranks divide one weight by different numbers, and average the "
        "gradients of different functions.",
    ),
    "unused": Kind(
        Harm.RESULTS,
        "Parameters got no gradient on some rank, under torch's wrapper",
        "The wrapper waits for them, so the other gradients are not averaged. Then it raises at "
        "the next forward, or the other ranks hang.",
    ),
    "disagreement": Kind(
        Harm.RESULTS,
        "Ranks disagree on a synchronized layer",
        "Their collectives no longer match, so they would abort, hang or mix unrelated statistics.",
    ),
    "stale": Kind(
        Harm.RESULTS,
        "A spectral norm is used in eval with stale vectors",
        "Its vectors are untrained, or belong to other weights, as in a moving average of a model. "
        "So the weight is divided by something else than its norm.",
    ),
    "left behind": Kind(
        Harm.RESULTS,
        "A copy of the model is evaluated on statistics that were never updated",
        "Its parameters follow those in training, as a moving average's do, but its running "
        "statistics don't. So it normalizes by the wrong ones.",
    ),
    "idle hook": Kind(
        Harm.RESULTS,
        "A spectral norm's hook never runs",
        "The weight is used without calling its module, so it is neither normalized nor trained.",
    ),
    "not finite": Kind(
        Harm.STATE,
        "Running statistics are not finite",
        "Training may look normal, but the model gives NaN or nonsense in eval mode for good.",
    ),
    "stalled": Kind(
        Harm.STATE,
        "Running statistics have stalled in 16 bits",
        "Each update is rounded away, so eval mode normalizes by the wrong statistics.",
    ),
    "rewritten": Kind(
        Harm.STATE,
        "State is written again in a checkpoint's recomputation",
        "It advances twice in each step. The recomputation agreed with the first run to within "
        "rounding, but whatever reads this state later is off.",
    ),
    "frozen": Kind(
        Harm.NOTE,
        "A frozen batch norm's statistics still move",
        "A file of the trained parameters alone, such as an adapter's, lacks them. The model that "
        "is loaded from it then computes something else.",
    ),
    "discarded": Kind(
        Harm.NOTE,
        "Each rank updates a buffer, and DDP replaces it with rank 0's",
        "It learns from rank 0's data alone.",
    ),
    "local": Kind(
        Harm.NOTE,
        "Buffers end up different on each rank",
        "Nothing syncs them, so each rank evaluates and saves a different model.",
    ),
    "few samples": Kind(
        Harm.NOTE,
        "A batch norm sees very few samples on each rank",
        "Its statistics are noisy, and the results depend on the number of ranks.",
    ),
}


class Trainer(NamedTuple):
    """Where a fix goes in a script whose model is built or wrapped by a framework."""

    model: str
    wrapper: str = WRAP


_IN_LIGHTNING = "is the LightningModule: apply this to `self`, once it has built its layers."
_FABRIC = Trainer(
    "is what you pass to fabric.setup(): apply this first.",
    "Fabric(strategy=ddpnorm.lightning.FabricStrategy())",
)
# By the Python module that runs the training.
TRAINERS = {
    "lightning.pytorch.trainer": Trainer(
        _IN_LIGHTNING, "Trainer(strategy=ddpnorm.lightning.DDPStrategy())"
    ),
    "pytorch_lightning.trainer": Trainer(
        _IN_LIGHTNING, "Trainer(strategy=ddpnorm.pytorch_lightning.DDPStrategy())"
    ),
    "lightning.fabric": _FABRIC,
    "lightning_fabric": _FABRIC,
    "accelerate.accelerator": Trainer(
        "is what you pass to accelerator.prepare(): apply this first.",
        "accelerator = ddpnorm.accelerate.Accelerator()",
    ),
    "transformers.trainer": Trainer(
        "is what you pass to the Trainer, or return from its model_init.",
        "trainer.accelerator.__class__ = ddpnorm.accelerate.Accelerator  # before train()",
    ),
    "ultralytics.engine": Trainer(
        "is trainer.model in an on_train_start callback. The trainer rebuilds yolo.model."
    ),
    "mmengine.runner": Trainer(
        "is runner.model: apply this before runner.train().",
        "class Wrapper(MMDistributedDataParallel, ddpnorm.DistributedDataParallel): pass",
    ),
}
