"""Exporters and tracers give graphs of standard operators that compute the same."""

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

import ddpnorm

from ..support import assert_same, images, randomize, small_network, snapshot, torchs_network

pytestmark = pytest.mark.compiler


class Everything(nn.Module):
    def __init__(self):
        super().__init__()
        self.drop_in = small_network()
        self.masked = randomize(ddpnorm.SyncBatchNorm(3))
        self.fused = randomize(
            ddpnorm.BatchNormAct2d(3, activation="leaky_relu", negative_slope=0.25)
        )
        self.conditional = ddpnorm.ConditionalBatchNorm2d(3, 3)
        self.frozen = randomize(ddpnorm.FrozenBatchNorm2d(3))
        self.double()

    def forward(self, input):
        hidden = self.fused(self.masked(self.drop_in(input), input[:, 0] > -1), input)
        return self.frozen(self.conditional(hidden, input.mean((2, 3))))


def trained():
    model = Everything()
    with torch.no_grad():
        for _ in range(3):
            model(images())
    return model.eval()


@pytest.mark.parametrize("strict", [False, True])
def test_export(strict):
    model = trained()
    before, shapes = snapshot(model), [{0: torch.export.Dim("batch", min=2, max=100)}]
    program = torch.export.export(model, (images().detach(),), dynamic_shapes=shapes, strict=strict)
    operators = [node.target for node in program.graph.nodes if node.op == "call_function"]
    assert {getattr(operator, "namespace", "aten") for operator in operators} == {"aten"}
    assert sum("batch_norm" in str(operator) for operator in operators) == 5
    input = images(7)
    assert_same(program.module()(input), model(input))
    assert_same(model.state_dict(), before)


@pytest.mark.parametrize("strict", [False, True])
def test_a_training_export_is_torchs_and_can_be_switched_to_eval(strict):
    """Quantization-aware training finds the node by name, and edits its `training` argument."""
    ours, torchs = (nn.Sequential(network()[1]) for network in (small_network, torchs_network))
    input = torch.randn(6, 4, 2, 2, dtype=torch.float64)
    modules = [torch.export.export(m, (input,), strict=strict).module() for m in (ours, torchs)]
    nodes = [[n for n in m.graph.nodes if n.op == "call_function"] for m in modules]
    assert [node.target for node in nodes[0]] == [node.target for node in nodes[1]]
    assert_same(*((module(input), module.state_dict()) for module in modules))

    (node,) = (node for node in nodes[0] if "batch_norm" in str(node.target))
    node.update_arg(5, False)
    modules[0].recompile()
    ours.load_state_dict(modules[0].state_dict())
    assert_same(modules[0](input), ours.eval()(input))


def test_a_training_export_that_has_no_operator_warns():
    with pytest.warns(UserWarning, match="export the model again in eval mode"):
        torch.export.export(Everything(), (images().detach(),), strict=False)


def test_onnx_runs_in_onnxruntime(tmp_path):
    import onnx
    import onnxruntime

    model, input, path = trained().float(), images().detach().float(), tmp_path / "model.onnx"
    # The exporter that each torch prefers.
    torch.onnx.export(model, (input,), path, input_names=["input"])
    assert {node.domain for node in onnx.load(path).graph.node} == {""}
    input = torch.randn_like(input)
    (output,) = onnxruntime.InferenceSession(path).run(None, {"input": input.numpy()})
    torch.testing.assert_close(torch.from_numpy(output), model(input))


TRACERS = {
    "jit": lambda model, input: torch.jit.trace(model, input),
    "make_fx": lambda model, input: make_fx(model)(input),
    "pre_dispatch": lambda model, input: make_fx(model, pre_dispatch=True)(input),
    "symbolic": lambda model, input: torch.fx.symbolic_trace(model),
}


@pytest.mark.parametrize("tracer", TRACERS)
@pytest.mark.parametrize("training", [False, True], ids=["eval", "train"])
@pytest.mark.filterwarnings("error:.*trace.*::ddpnorm.*")
def test_tracers(tracer, training):
    if tracer == "jit" and not hasattr(getattr(torch, "jit", None), "trace"):
        pytest.skip("this torch has no torch.jit.trace")
    model, twin = trained().train(training), trained().train(training)
    traced = TRACERS[tracer](model, images())
    twin.load_state_dict(model.state_dict())
    for _ in range(2):
        input = images()
        outputs = traced(input), twin(input)
        assert_same(*outputs)
        assert_same(*(torch.autograd.grad(output.sin().sum(), input) for output in outputs))
        assert_same(model.state_dict(), twin.state_dict())


def test_a_symbolic_trace_keeps_layers_whole_and_runs_their_hooks_once():
    model, torchs, input = small_network(), torchs_network(), images()
    assert [node.op for node in torch.fx.symbolic_trace(model).graph.nodes][1:-1] == [
        "call_module"
    ] * 4
    for network in (model, torchs):
        network[1].register_forward_hook(lambda module, inputs, output: output * 2)
    traced = torch.fx.symbolic_trace(model)
    for training in (True, False):
        assert_same(traced.train(training)(input), torchs.train(training)(input))


def test_a_symbolic_trace_that_would_be_wrong_is_refused():
    class Custom(nn.Linear):
        pass

    with pytest.raises(RuntimeError, match="Make the module a leaf"):
        torch.fx.symbolic_trace(nn.Sequential(ddpnorm.spectral_norm(Custom(3, 3))))
    with pytest.raises(RuntimeError, match=r"put it in an nn\.Sequential"):
        torch.fx.symbolic_trace(ddpnorm.BatchNorm1d(3))
