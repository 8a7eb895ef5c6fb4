"""The record that a synchronized layer sends to the other ranks, and the tag that says what it is.

A record is two values for each channel, a count and a tag. Forward and backward records have one
size, so ranks that are out of step still finish their collective, and can then see the mismatch.
The kernels write and compare tags by themselves, in csrc/record_tag.h.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from .._compat.tensor import without_subclass

# The phases of a call. Each collective that `create_graph=True` adds gets a further one.
FORWARD, BACKWARD = 1, 2
# Two layers' numbers that are this far apart belong to different models, and aren't compared.
UNRELATED = 1 << 20


class Tag(NamedTuple):
    """Records belong together if their tags agree. A field of 0 agrees with any value."""

    phase: int = 0
    layer: int | Tensor = 0
    requires_grad: int = 0  # In a forward with grad enabled: 1 if the input doesn't, 2 if it does.
    # In a forward each rank proposes a number, and these aren't compared. The call's number is made
    # from all of them, so ranks agree on it without having to count their calls alike.
    call: int | Tensor = 0


TAG_SIZE = len(Tag._fields)


class Gathered(NamedTuple):
    """All ranks' records as rows, and the tensor in which a backend writes its verdict on them.

    A verdict has a flag for each field of `Tag`, set if that differs, and then the call's number.
    """

    records: Tensor
    verdict: Tensor


def awaiting_verdict(records: Tensor) -> Gathered:
    return Gathered(records, records.new_empty(TAG_SIZE + 1))


def tagged(values: Tensor, tag: Tag) -> Tensor:
    """Return `values`, which end with the count, as a record."""
    values = without_subclass(values)
    fields = [
        field.to(values, non_blocking=True).view(1)
        if isinstance(field, Tensor)
        else values.new_full((1,), field)
        for field in tag
    ]
    return torch.cat([values, *fields])


def compare_tags(records: Tensor, is_forward: bool) -> tuple[Tensor, Tensor]:
    """Return the records without their tags, or NaNs if those differ, and the verdict."""
    values, tags = records[:, :-TAG_SIZE], records.detach()[:, -TAG_SIZE:]
    highest = tags.amax(0)
    gaps = highest - torch.where(tags == 0, highest, tags).amin(0)
    differs = (gaps > 0) & (gaps < UNRELATED)
    if is_forward:
        differs = torch.cat([differs[:-1], differs.new_zeros(1)])
    call = 1 + tags[:, -1:].long().sum(0) % (UNRELATED - 1)
    verdict = torch.cat([differs.to(records.dtype), call.to(records.dtype)])
    return torch.where(differs.any(), torch.nan, values), verdict
