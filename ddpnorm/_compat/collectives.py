"""An all-gather into one tensor, under whichever name this torch gives it."""

import torch.distributed as dist
from torch import Tensor

# Newer releases deprecate the older name.
_NAME = "all_gather_single" if hasattr(dist, "all_gather_single") else "all_gather_into_tensor"


def all_gather_single(output: Tensor, input: Tensor, group: "dist.ProcessGroup") -> None:
    getattr(dist, _NAME)(output, input, group=group)
