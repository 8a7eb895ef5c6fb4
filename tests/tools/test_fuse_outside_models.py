"""Families of torchvision and timm, fused, against themselves on torch's layers in float64."""

import copy
import importlib

import pytest
import torch

import ddpnorm

from .test_fuse import fusions
from .test_fuse_programs import as_a_later_call
from .test_outside_models import errors, step

pytestmark = pytest.mark.outside_models

# With the least share of its layers that must be fused. The rest end shortcuts and projections.
FAMILIES = [
    ("torchvision", "resnet18", {}, 0.85),
    ("torchvision", "densenet121", {"memory_efficient": True}, 0.5),
    ("torchvision", "efficientnet_b0", {}, 0.65),
    ("torchvision", "mobilenet_v2", {"width_mult": 0.35}, 0.85),
    ("torchvision", "mobilenet_v3_small", {}, 0.8),
    ("torchvision", "regnet_y_400mf", {}, 0.9),
    ("torchvision", "shufflenet_v2_x0_5", {}, 0.65),
    ("torchvision", "googlenet", {"aux_logits": False, "init_weights": False}, 1.0),
    ("timm", "test_resnet", {}, 0.7),
    ("timm", "test_efficientnet", {}, 0.65),
    ("timm", "test_byobnet", {}, 0.7),
    ("timm", "resnetv2_50", {"layers": [1, 1, 1, 1]}, 1.0),
    ("timm", "mobilenetv3_small_050", {}, 0.8),
    ("timm", "ghostnet_050", {}, 0.4),
    ("timm", "repvgg_a0", {}, 0.35),
    ("timm", "mobilevit_xxs", {}, 0.75),
]


@pytest.mark.parametrize(("library", "name", "options", "share"), FAMILIES, ids=str)
def test_a_family(library, name, options, share):
    package = importlib.import_module(library)
    create = package.create_model if library == "timm" else package.models.get_model
    original = create(name, num_classes=5, **options).double()
    input = torch.randn(3, 3, 64, 64, dtype=torch.float64)
    for recompute, training in ((True, True), (False, False)):
        torchs = copy.deepcopy(original).train(training)
        model = ddpnorm.fuse(copy.deepcopy(torchs), recompute=recompute)
        with ddpnorm.use_backend("native"), as_a_later_call(training):
            actual = step(model, lambda m: m(input))
        compared = 2 if options.get("memory_efficient") else 3  # torch counts such batches twice
        assert max(errors(actual, step(torchs, lambda m: m(input)))[:compared]) < 1e-8
        fused = fusions(model)
        assert sum(map(bool, fused)) >= share * len(fused) > 0
