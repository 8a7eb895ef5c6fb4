"""Runs a function on real processes that talk over loopback."""

import multiprocessing
import os
import tempfile
import time
import traceback
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

# A fork server that has imported torch starts a rank in milliseconds.
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["torch", "torch._dynamo", "ddpnorm", "pytest"])


def run_ranks(world_size, function, *args, backend="gloo", group_timeout=60, timeout=300):
    """Call `function(rank, *args)` on each rank, and return the results in rank order."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        shared = (world_size, folder, backend, group_timeout, function, args)
        processes = [_context.Process(target=_main, args=(r, *shared)) for r in range(world_size)]
        for process in processes:
            process.start()
        deadline = time.monotonic() + timeout
        while time.monotonic() < deadline and not any(folder.glob("*.error")):
            if all(
                (folder / f"{rank}.result").exists() or not process.is_alive()
                for rank, process in enumerate(processes)
            ):
                break
            time.sleep(0.01)
        for process in processes:
            process.kill()
            process.join()

        errors = [f"rank {f.stem}:\n{f.read_text()}" for f in sorted(folder.glob("*.error"))]
        assert not errors, "\n".join(errors)
        results = [folder / f"{rank}.result" for rank in range(world_size)]
        missing = [int(file.stem) for file in results if not file.exists()]
        assert not missing, f"ranks {missing} hung or died"
        return [torch.load(file, weights_only=False) for file in results]


def _main(rank, world_size, folder, backend, group_timeout, function, args):
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    draft = folder / f"{rank}.draft"
    try:
        dist.init_process_group(
            backend,
            init_method=f"file://{folder}/store",
            rank=rank,
            world_size=world_size,
            timeout=timedelta(seconds=group_timeout),
        )
        torch.save(function(rank, *args), draft)
        draft.rename(draft.with_suffix(".result"))
    except BaseException:
        draft.write_text(traceback.format_exc())
        draft.rename(draft.with_suffix(".error"))
    # The parent ends every rank. One that left early would cut the others' connections, and
    # torch 2.6 can deadlock in destroy_process_group().
    time.sleep(3600)
