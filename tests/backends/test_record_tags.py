"""Every backend writes and compares the tags of synchronized records alike."""

import random

import pytest
import torch

from ddpnorm.backends import selection
from ddpnorm.backends.interface import BatchOptions, BatchTensors, GradientTensors, Wanted
from ddpnorm.distributed.records import TAG_SIZE, UNRELATED, Tag, awaiting_verdict

from . import ALL, on

pytestmark = on(ALL)


def draw_tags(choose):
    """Return a tag for each rank. Most fields agree, are 0, or belong to another model."""
    usual = Tag(choose.randint(1, 3), 40 * UNRELATED + 5, choose.randint(1, 2), 77)
    others = Tag([4], [usual.layer + 1, usual.layer + 4 * UNRELATED], [3], [78])

    def field(index):
        return choose.choices([usual[index], 0, choose.choice(others[index])], [12, 3, 1])[0]

    return [Tag(*map(field, range(TAG_SIZE))) for _ in range(choose.randint(1, 5))]


def expected_verdict(tags, is_forward):
    columns = [[value for value in column if value] for column in zip(*tags, strict=True)]
    flags = [0 < max(c, default=0) - min(c, default=0) < UNRELATED for c in columns]
    flags[-1] &= not is_forward
    return [*flags, 1 + sum(columns[-1]) % (UNRELATED - 1)]


@pytest.mark.parametrize("shape", [(4, 3), (2, 300, 3)], ids=str)
def test_random_tags(device, shape):
    input = torch.randn(shape, device=device)
    backend = selection.select(selection.settings.mode, input)
    options, choose, outcomes = BatchOptions(True, 1e-5), random.Random(0), set()
    for _ in range(40):
        tags = draw_tags(choose)
        state = [torch.zeros(shape[1], device=device) for _ in "mv"]
        state.append(torch.tensor(0, device=device))
        tensors = BatchTensors(input, None, None, None, None, *state)
        forward = backend.batch_norm_forward(tensors, options)
        moments = awaiting_verdict(torch.stack([forward.moments(tensors, tag) for tag in tags]))
        assert moments.records[:, -TAG_SIZE:].tolist() == list(map(list, tags))
        output, statistics = forward.normalize(tensors, 0.5, moments)
        assert moments.verdict.tolist() == expected_verdict(tags, is_forward=True)
        agree = not moments.verdict[:TAG_SIZE].any()
        assert output.isfinite().all() if agree else output.isnan().all()
        assert [bool(buffer.any()) for buffer in state] == [agree] * 3
        outcomes.add(("forward", agree))
        if not agree:
            continue

        tags = [tag._replace(requires_grad=0) for tag in draw_tags(choose)]
        saved = GradientTensors(input.sin(), input, statistics)
        backward = backend.batch_norm_backward(saved, options, Wanted(True, False, False, False))
        on_device = [tag._replace(call=statistics.new_tensor([tag.call])) for tag in tags]
        sums = awaiting_verdict(torch.stack([backward.sums(saved, tag)[0] for tag in on_device]))
        assert sums.records.shape[1] == moments.records.shape[1]
        assert sums.records[:, -TAG_SIZE:].tolist() == list(map(list, tags))
        grad = backward.gradients(saved, sums)[0]
        assert sums.verdict.tolist() == expected_verdict(tags, is_forward=False)
        agree = not sums.verdict[:TAG_SIZE].any()
        assert grad.isfinite().all() if agree else grad.isnan().all()
        outcomes.add(("backward", agree))
    assert len(outcomes) == 4
