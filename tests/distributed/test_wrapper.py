"""When the wrapper talks, what it accepts, and how it fails."""

import copy
import gc
import inspect
import io
import os
import weakref
from contextlib import nullcontext
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import ddp_zero_hook
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import (
    allreduce_hook,
    fp16_compress_hook,
)
from torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook import PowerSGDState, powerSGD_hook
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.utils.checkpoint import checkpoint

import ddpnorm
from ddpnorm import DistributedDataParallel
from ddpnorm.distributed import comm

from ..ranks import run_ranks
from . import test_gradients as scenarios
from .oracle import (
    WIDTH,
    assert_close,
    assert_same_gradients,
    build,
    collectives_so_far,
    from_every_rank,
    mlp,
    run_every_rank,
    shard,
)
from .test_gradients import SMALL_BUCKETS, Blocks, loss, ordinary

Torchs = nn.parallel.DistributedDataParallel
on_two_and_three_ranks = pytest.mark.parametrize("world_size", [2, 3])


def check_a_step(net, twin, rank, step=0):
    net.zero_grad()
    ordinary(net, shard(rank, step), rank, step)
    run_every_rank(ordinary, twin, step)
    assert_same_gradients(net, twin)


def no_sync(rank):
    def accumulated(net, x, rank, step):
        loss(net(x, lambda blocks, x: blocks[rank](x))).backward()
        loss(net(2 * x, lambda blocks, x: blocks[3](x))).backward()

    def penalty(model):  # Its gradient arrives before an output shows whether to average.
        return 0 * model.blocks[3][2].bias.sum()

    model, twin = build(Blocks)
    net = DistributedDataParallel(model, **SMALL_BUCKETS)
    for step, around in enumerate(["forward", "backward", "forward backward"] * 2):
        x = shard(rank, step)
        net.zero_grad()
        before = collectives_so_far()
        with net.no_sync() if "forward" in around else nullcontext():
            y = net(x, lambda blocks, x: blocks[rank](x))
        with net.no_sync() if "backward" in around else nullcontext():
            (loss(y) + penalty(model)).backward()
        assert collectives_so_far() == before
        twin.zero_grad()
        (loss(twin.blocks[rank](x)) + penalty(twin)).backward()
        assert_same_gradients(model, twin)

        loss(net(2 * x, lambda blocks, x: blocks[3](x))).backward()
        run_every_rank(accumulated, twin, step)
        assert_same_gradients(model, twin)

    # One forward outside `no_sync` is enough, whichever comes first.
    for quiet in (0, 1):
        net.zero_grad()
        outputs = []
        for index in (0, 1):
            with net.no_sync() if index == quiet else nullcontext():
                outputs.append(net((index + 1) * shard(rank)))
        (loss(outputs[0]) - loss(outputs[1])).backward()
        run_every_rank(scenarios.two_forwards_one_backward, twin)
        assert_same_gradients(model, twin)


@on_two_and_three_ranks
def test_no_sync_around_the_forward_the_backward_or_both(world_size):
    run_ranks(world_size, no_sync)


def alone_on_rank_zero(rank):
    model, twin = build(lambda: nn.Sequential(mlp(), nn.BatchNorm1d(WIDTH)))
    net = DistributedDataParallel(model)
    for step in range(3):
        check_a_step(net, twin, rank, step)
        if rank == 0:
            before = collectives_so_far()
            net.eval()
            twin.load_state_dict(model.state_dict())
            x = shard(7).requires_grad_()
            for mode in (torch.no_grad, torch.inference_mode, torch.enable_grad):
                with mode():
                    assert_close(net(x), twin.eval()(x))
            local = torch.autograd.grad(loss(net(x)), list(net.parameters()))
            assert_close(local, torch.autograd.grad(loss(twin(x)), list(twin.parameters())))
            loss(net(x)).backward(inputs=[x])
            assert collectives_so_far() == before
            net.train()
            twin.train()


@on_two_and_three_ranks
def test_validation_and_autograd_grad_on_rank_zero_alone(world_size):
    run_ranks(world_size, alone_on_rank_zero)


def frozen_modules(rank):
    features, _ = build(mlp, seed=rank)
    _, first_ranks_features = build(mlp)
    frozen = DistributedDataParallel(features.requires_grad_(False))
    assert frozen.module is features
    assert list(frozen.state_dict()) == [f"module.{key}" for key in features.state_dict()]
    frozen = copy.deepcopy(frozen)
    empty = DistributedDataParallel(nn.Tanh())

    model, twin = build(mlp, seed=5)
    net = DistributedDataParallel(model)
    whole = nn.Sequential(twin, first_ranks_features.requires_grad_(False), nn.Tanh())
    for step in range(2):
        check_a_step(nn.Sequential(net, frozen, empty), whole, rank, step)

    model.load_state_dict(twin.state_dict(), assign=True)
    with pytest.raises(RuntimeError, match=r"0\.weight was absent when"):
        net(shard(rank))


@on_two_and_three_ranks
def test_frozen_modules_are_accepted_and_unknown_parameters_refused(world_size):
    run_ranks(world_size, frozen_modules)


def meaningless_strides(rank):
    def scenario(net, x, rank, step):
        loss(net(x[:, :, None, None].expand(-1, -1, 2, 2))).backward()

    model, twin = build(lambda: nn.Conv2d(WIDTH, 3, 1))
    strides = (WIDTH, 1, WIDTH, WIDTH) if rank else (WIDTH, 1, 1, 1)
    model.weight.data = model.weight.data.as_strided(model.weight.shape, strides)
    net = DistributedDataParallel(model)
    for step in range(3):
        net.zero_grad()
        scenario(net, shard(rank, step), rank, step)
        run_every_rank(scenario, twin, step)
        assert_same_gradients(model, twin)
    assert model.weight.stride() == strides


@on_two_and_three_ranks
def test_strides_may_differ_in_dimensions_of_size_one(world_size):
    run_ranks(world_size, meaningless_strides)


def meaningful_strides(rank):
    model = nn.Conv2d(WIDTH, 3, 1)
    if rank:
        model.weight.data = model.weight.data.as_strided(model.weight.shape, (1, 3, 1, 1))
    # Only the rank that differs finds out, and the other would wait for it in the broadcast.
    with (
        mock.patch("torch.nn.parallel.distributed._sync_module_states"),
        pytest.raises(RuntimeError, match="not to match strides") if rank else nullcontext(),
    ):
        DistributedDataParallel(model)


def test_strides_that_change_the_order_of_values_are_still_refused():
    run_ranks(2, meaningful_strides)


def hooks_views_and_overlap(rank):
    events = []

    def hook(group, bucket):
        events.append("bucket")
        return allreduce_hook(group, bucket)

    model, twin = build(Blocks)
    net = DistributedDataParallel(model, gradient_as_bucket_view=True, **SMALL_BUCKETS)
    net.register_comm_hook(None, hook)
    model.blocks[0][0].weight.register_hook(lambda _: events.append("first layer"))
    addresses = []
    for step in range(3):
        events.clear()
        check_a_step(net, twin, rank, step)
        addresses.append([parameter.grad.data_ptr() for parameter in model.parameters()])
    assert events[: events.index("first layer")].count("bucket") >= 4
    assert addresses[1] == addresses[2]
    assert all(parameter.grad._is_view() for parameter in model.parameters())


def test_hooks_views_and_overlap_keep_working():
    run_ranks(2, hooks_views_and_overlap)


def overlap_by_default(rank):
    def scenario(net, x, rank, step):
        loss(net(x.repeat(1, 64))).backward()

    def hook(group, bucket):
        events.append("bucket")
        return allreduce_hook(group, bucket)

    events = []
    model, twin = build(lambda: nn.Sequential(*(nn.Linear(256, 256) for _ in range(5))))
    net = DistributedDataParallel(model)
    net.register_comm_hook(None, hook)
    model[0].weight.register_hook(lambda _: events.append("first layer"))
    for step in range(2):
        events.clear()
        net.zero_grad()
        scenario(net, shard(rank, step), rank, step)
        run_every_rank(scenario, twin, step)
        assert_same_gradients(model, twin)
    assert events == ["bucket", "first layer", "bucket"]


def test_default_buckets_overlap_with_the_backward():
    run_ranks(2, overlap_by_default)


def overlap_with_synchronized_layers(rank):
    def hook(group, bucket):
        events.append("bucket")
        return allreduce_hook(group, bucket)

    results, events = [], []
    for always in (False, True):
        model, _ = build(lambda: nn.Sequential(mlp(), ddpnorm.SyncBatchNorm(WIDTH), mlp(), mlp()))
        net = DistributedDataParallel(model, always_overlap=always, **SMALL_BUCKETS)
        net.register_comm_hook(None, hook)
        model[0][0].weight.register_hook(lambda _: events.append("first layer"))
        for step in range(3):
            events.clear()
            ordinary(net, shard(rank, step), rank, step)
        assert (events[0] == "bucket") == always
        results.append([parameter.grad for parameter in model.parameters()])
    assert_close(*results)


def test_always_overlap():
    run_ranks(2, overlap_with_synchronized_layers)


def newer_options(rank):
    known = inspect.signature(Torchs).parameters
    options = {"batched_grad_copy": True, "lazy_bucket_allocation": True, "init_sync": False}
    options |= {"bucket_cap_mb_list": [1e-4, 1e-3], "forward_sync_buffers": False}
    for name in sorted(options.keys() & known.keys()):
        scenarios.follow_the_oracle(rank, scenarios.retained_graph, {name: options[name]})
    if "skip_all_reduce_unused_params" in known:
        with pytest.warns(UserWarning, match="skip_all_reduce_unused_params has no effect"):
            DistributedDataParallel(mlp(), skip_all_reduce_unused_params=True)

    model, twin = build(mlp)
    net = DistributedDataParallel(model)
    check_a_step(net, twin, rank)
    net._update_process_group(dist.new_group())
    before = collectives_so_far()
    for step in range(2):
        check_a_step(net, twin, rank, step)
    assert collectives_so_far() == before

    net._remove_autograd_hooks()
    for each in (net, twin):
        each.zero_grad()
        ordinary(each, shard(rank), rank, 0)
    assert_same_gradients(model, twin)


def test_the_rest_of_what_torchs_wrapper_offers():
    run_ranks(2, newer_options)


def lossy_hooks(rank):
    """These round or approximate, so the reference is torch's DDP with the same hook."""
    for state, hook in [
        (lambda: None, fp16_compress_hook),
        (lambda: PowerSGDState(None, start_powerSGD_iter=2, min_compression_rate=1), powerSGD_hook),
    ]:
        model, twin = build(lambda: nn.Sequential(mlp(), nn.BatchNorm1d(WIDTH)))
        nets = [DistributedDataParallel(model), Torchs(twin)]
        for net in nets:
            net.register_comm_hook(state(), hook)
        for step in range(4):
            for net in nets:
                net.zero_grad()
                ordinary(net, shard(rank, step), rank, step)
            assert_same_gradients(model, twin)


def test_hooks_that_compress_and_chain_collectives():
    run_ranks(2, lossy_hooks)


def as_on_a_gpu(rank):
    reads = []
    tolist = torch.Tensor.tolist
    with (
        mock.patch.object(comm, "is_free_to_read", lambda device: False),
        mock.patch.object(torch.Tensor, "tolist", lambda x: reads.append(x) or tolist(x)),
    ):
        scenarios.follow_the_oracle(rank, scenarios.retained_graph, SMALL_BUCKETS)
        assert len(reads) == 1  # In the first of twelve backwards.

        def starts_checkpointing(net, x, rank, step):
            (scenarios.reentrant_reuse if step >= 2 else ordinary)(net, x, rank, step)

        for scenario in (
            scenarios.unused_by_rank_and_step,
            scenarios.reentrant_reuse,
            scenarios.wrapper_inside_checkpoints,
            starts_checkpointing,
        ):
            scenarios.follow_the_oracle(rank, scenario, SMALL_BUCKETS)

        def reuses_what_was_sent(net, x, rank, step):
            scenarios.reentrant_reuse_that_starts_late_on_one_rank(net, x, 1, step)

        with pytest.raises(RuntimeError, match="Pass use_reentrant=False"):
            scenarios.follow_the_oracle(rank, reuses_what_was_sent, SMALL_BUCKETS)


def test_where_reading_flags_would_stall_the_host_they_are_read_only_for_a_reason():
    run_ranks(2, as_on_a_gpu)


def nested_on_another_thread(rank):
    def nested(function, x, depth):
        if not depth:
            return function(x)
        return checkpoint(nested, function, x + function(x) / 50, depth - 1, use_reentrant=True)

    def run(blocks, x):
        return blocks[2](nested(blocks[1], blocks[0](x), depth=63))

    def scenario(net, x, rank, step):
        loss(net(x, run)).backward()

    scenarios.follow_the_oracle(rank, scenario, SMALL_BUCKETS)


@pytest.mark.slow
def test_a_reentrant_backward_may_end_on_another_thread_than_it_started():
    """The engine hands a backward to a pool of threads at a depth of 60."""
    run_ranks(2, nested_on_another_thread)


def fail(_grad):
    raise ValueError("bad batch")


def failed_backwards(rank):
    model, twin = build(Blocks)
    net = DistributedDataParallel(model, **SMALL_BUCKETS)

    def fail_at(tensor):
        tensor.register_hook(fail)
        return tensor

    # After an inner backward has ended and before the outer one is reached, with its graph kept.
    x = shard(rank).requires_grad_()
    start = 2 * x
    kept = fail_at(3 * x).sum() + loss(checkpoint(net, start, use_reentrant=True))
    with pytest.raises(ValueError, match="bad batch"):
        kept.backward()
    check_a_step(net, twin, rank)

    # Before anything was sent.
    with pytest.raises(ValueError, match="bad batch"):
        loss(net(x, lambda blocks, x: fail_at(blocks[0](x)) + 1)).backward()
    check_a_step(net, twin, rank, 1)

    # With buckets in flight.
    with pytest.raises(ValueError, match="bad batch"):
        loss(net(x, lambda blocks, x: blocks[3](fail_at(blocks[0](x))))).backward()
    with pytest.raises(RuntimeError, match="Wrap the module again"):
        loss(net(x)).backward()
    check_a_step(DistributedDataParallel(model), twin, rank, 2)


def test_a_failed_backward_is_forgotten_or_makes_the_next_one_raise():
    run_ranks(2, failed_backwards)


def lifetimes(rank):
    gc.disable()
    model, twin = build(mlp)
    old = DistributedDataParallel(model)
    check_a_step(old, twin, rank)
    net = DistributedDataParallel(model)
    if rank:
        del old  # As if only this rank had collected it yet.
    check_a_step(net, twin, rank)

    file = io.BytesIO()
    torch.save(net, file)
    for clone in (copy.deepcopy(net), torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        for step in range(2):
            check_a_step(clone, twin, rank, step)

    reference = weakref.ref(net)
    del net
    assert reference() is None
    before = collectives_so_far()
    loss(model(shard(rank))).backward()
    assert collectives_so_far() == before


def test_wrappers_can_be_replaced_copied_and_dropped():
    run_ranks(2, lifetimes)


def subgroup(rank):
    group = dist.new_group([1, 2])
    if rank == 0:
        return
    model, twin = build(lambda: nn.Sequential(mlp(), nn.BatchNorm1d(WIDTH)))
    net = DistributedDataParallel(model, process_group=group)
    loss(net(shard(rank))).backward()
    ((loss(twin(shard(1))) + loss(twin(shard(2)))) / 2).backward()
    assert_same_gradients(model, twin)
    ddpnorm.check_replicas(net)


def test_a_subgroup_without_rank_zero():
    run_ranks(3, subgroup)


def ignored_tensors(rank):
    model, twin = build(lambda: nn.Sequential(mlp(), nn.BatchNorm1d(WIDTH)))
    Torchs._set_params_and_buffers_to_ignore_for_model(model, ["1.bias", "1.running_mean"])
    net = DistributedDataParallel(model)
    loss(net(shard(rank))).backward()
    loss(twin(shard(rank))).backward()
    assert_close(model[1].bias.grad, twin[1].bias.grad)
    assert_close(model[1].running_mean, twin[1].running_mean)
    assert_close(model[1].running_var, sum(from_every_rank(twin[1].running_var)) / 2)
    ddpnorm.check_replicas(net)


def test_ignored_parameters_and_buffers_stay_local():
    run_ranks(2, ignored_tensors)


def compiled(rank):
    graphs = []

    def backend(graph, _inputs):
        graphs.append(graph)
        return graph.forward

    def compile_(target):
        return torch.compile(target, backend=backend)

    scenario = scenarios.two_forwards_two_backwards
    for what in ("module", "wrapper", "step"):
        torch.compiler.reset()
        graphs.clear()
        model, twin = build(Blocks)
        net = DistributedDataParallel(compile_(model) if what == "module" else model)
        net = compile_(net) if what == "wrapper" else net
        run = compile_(scenario) if what == "step" else scenario
        for step in range(3):
            net.zero_grad()
            run(net, shard(rank, step), rank, step)
            run_every_rank(scenario, twin, step)
            assert_same_gradients(model, twin)
        assert [graph.code.count("nn.linear(") for graph in graphs].count(8) == 1
        traced = [code.co_filename for code in traced_code()]
        assert scenarios.__file__ in traced
        assert not any(name.startswith(os.path.dirname(ddpnorm.__file__)) for name in traced)


def traced_code():
    return [code for ref in torch._dynamo.convert_frame.input_codes.seen if (code := ref())]


@pytest.mark.compiler
def test_compiling_the_module_the_wrapper_or_the_whole_step():
    run_ranks(2, compiled)


def overlap_with_zero(net):
    zero = ZeroRedundancyOptimizer(net.parameters(), torch.optim.SGD, overlap_with_ddp=True, lr=1)
    with mock.patch("torch.distributed.get_backend", return_value="nccl"):  # It refuses gloo.
        hook = ddp_zero_hook.hook_with_zero_step(allreduce_hook, net, zero)
    net.register_comm_hook(None, hook)


def refusals(_rank):
    model = mlp()
    named = list(model.named_parameters())
    for name, value in [
        ("mixed_precision", nn.parallel.distributed._MixedPrecision(torch.bfloat16)),
        ("delay_all_reduce_named_params", named[:1]),
        ("param_to_hook_all_reduce", named[0][1]),
    ]:
        with pytest.raises(NotImplementedError, match=name):
            DistributedDataParallel(model, **{name: value})
    with (
        torch._dynamo.config.patch(optimize_ddp="python_reducer"),
        pytest.raises(NotImplementedError, match="python_reducer"),
    ):
        DistributedDataParallel(model)
    with pytest.raises(TypeError, match="bucket_size"):
        DistributedDataParallel(model, bucket_size=3)

    net = DistributedDataParallel(model)
    for name, call in [
        ("overlap_with_ddp", lambda: overlap_with_zero(net)),
        ("manual", lambda: setattr(net, "require_manual_backward_finalization", True)),
        ("_register_buffer_comm_hook", lambda: net._register_buffer_comm_hook(None, print)),
        ("_register_fused_optim", lambda: net._register_fused_optim(torch.optim.SGD, 0.1)),
    ]:
        with pytest.raises(NotImplementedError, match=name):
            call()

    x = shard(0).float()
    with pytest.raises(NotImplementedError, match="create_graph"):
        loss(net(x)).backward(create_graph=True)
    result = loss(net(x))
    with (
        torch._dynamo.compiled_autograd._enable(lambda graph: graph),
        pytest.raises(NotImplementedError, match="compiled autograd"),
    ):
        result.backward()

    model.zero_grad()
    with net.join(enable=False):
        loss(net(x)).backward()
    expected = torch.autograd.grad(loss(model(x)), model[0].weight)
    assert torch.equal(model[0].weight.grad, *expected)


def test_unsupported_options_are_refused_by_name():
    run_ranks(1, refusals)


def test_the_constructor_is_torchs():
    assert issubclass(DistributedDataParallel, Torchs)
    *twins, own = inspect.signature(DistributedDataParallel).parameters.values()
    assert twins == list(inspect.signature(Torchs).parameters.values())
    assert str(own) == "always_overlap=False"


def lose_a_rank(rank, how, folder):
    model, twin = build(mlp)
    dist.barrier()  # However slowly the ranks started, the short timeout begins with both here.
    group = dist.new_group(timeout=timedelta(seconds=8))
    net = DistributedDataParallel(model, process_group=group)
    for step in range(2):
        check_a_step(net, twin, rank, step)
    dist.barrier()
    if rank == 0:
        with pytest.raises(RuntimeError, match=r"(?i)time.*out|clos|reset|broken pipe"):
            loss(net(shard(rank))).backward()
        (folder / "raised").touch()
    elif how == "dead":
        os._exit(0)
    if how == "missing":
        dist.barrier()  # The missing rank is busy here, with its wrapper and group still alive.


@pytest.mark.slow
def test_a_missing_rank_ends_in_an_error(tmp_path):
    run_ranks(2, lose_a_rank, "missing", tmp_path)
    assert (tmp_path / "raised").exists()


def test_a_dead_rank_ends_in_an_error(tmp_path):
    with pytest.raises(AssertionError, match=r"ranks \[1\] hung or died"):
        run_ranks(2, lose_a_rank, "dead", tmp_path)
    assert (tmp_path / "raised").exists()
