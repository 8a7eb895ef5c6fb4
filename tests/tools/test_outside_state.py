"""Other projects' stateful modules, protected, against the same with no checkpoint."""

import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import ddpnorm

from ..support import import_monai

pytestmark = pytest.mark.outside_models


class Around(nn.Module):
    """Calls `layer` in its own way, between two trained layers."""

    def __init__(self, layer, call):
        super().__init__()
        self.first, self.layer, self.last = nn.Linear(8, 8), layer, nn.Linear(8, 8)
        self.call = call

    def forward(self, x, step):
        return self.last(self.call(self.layer, self.first(x), step))


def vector_quantize(**options):
    from vector_quantize_pytorch import VectorQuantize

    def call(layer, x, step):
        quantized, _, loss = layer(x, accum_ema_update=step % 2 == 0)
        return quantized * x + loss

    return Around(VectorQuantize(8, 16, **options), call)


def rotary():
    from rotary_embedding_torch import RotaryEmbedding

    def call(layer, x, step):  # the cache grows in each step
        return layer.rotate_queries_or_keys(x.repeat(1, 1 + step, 1))[:, -x.shape[1] :]

    return Around(RotaryEmbedding(4), call)


def leaky():
    import snntorch

    def call(layer, x, step):
        if step % 2 == 0:
            layer.reset_mem()
        return sum(layer(x)) if step % 2 else layer(x)[1]

    return Around(snntorch.Leaky(0.9, threshold=0.3), call)


def vqvae():
    def call(layer, x, step):
        images, loss = layer(x[:, None].float())
        return images[:, 0] + loss

    sizes = {"channels": (4,), "num_res_channels": 4, "num_res_layers": 1, "embedding_dim": 4}
    steps = {"downsample_parameters": ((2, 4, 1, 1),), "upsample_parameters": ((2, 4, 1, 1, 0),)}
    vqvae = import_monai().networks.nets.VQVAE
    return Around(vqvae(2, 1, 1, num_embeddings=8, **sizes, **steps), call)


MODELS = {
    "vector-quantize": vector_quantize,
    "vector-quantize, with k-means": partial(
        vector_quantize, kmeans_init=True, threshold_ema_dead_code=2
    ),
    "rotary": rotary,
    "snnTorch": leaky,
    "MONAI": vqvae,
}


def train(model, through):
    """Each backward follows two calls."""
    torch.manual_seed(1)
    results = []
    for first in (0, 2):
        inputs = torch.randn(2, 3, 8, 8, requires_grad=True)
        outputs = [through(model, input, first + step) for step, input in enumerate(inputs)]
        sum(outputs).sin().sum().backward()
        results += [outputs, inputs.grad, copy.deepcopy(model.state_dict())]
    return results, [parameter.grad for parameter in model.parameters()]


@pytest.mark.parametrize("reentrant", [None, False, True], ids=["plain", "kept", "reentrant"])
@pytest.mark.parametrize("name", MODELS)
def test_protected(name, reentrant):
    def plainly(model, *args):
        return model(*args)

    torch.manual_seed(0)
    plain = MODELS[name]()
    ours = ddpnorm.protect(copy.deepcopy(plain))
    through = plainly if reentrant is None else partial(checkpoint, use_reentrant=reentrant)
    if name == "snnTorch" and reentrant:  # its gradient passes through the membrane potential
        with pytest.raises(RuntimeError, match=r"through Leaky\.mem"):
            train(ours, through)
    else:
        torch.testing.assert_close(train(ours, through), train(plain, plainly))
