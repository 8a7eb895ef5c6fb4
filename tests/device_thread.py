"""Runs every backward on one long-lived thread, as the autograd engine does for a GPU."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch

from ddpnorm.distributed import backward_order

THREADS = pytest.mark.parametrize("threaded", [False, True], ids=["one_thread", "device_thread"])


@contextlib.contextmanager
def device_thread(enabled=True):
    if not enabled:
        yield
        return
    run_backward = torch.autograd._engine_run_backward
    with ThreadPoolExecutor(1) as thread:
        own = thread.submit(threading.get_ident).result()

        def on_that_thread(*args, **kwargs):
            if threading.get_ident() == own:  # a reentrant backward
                return run_backward(*args, **kwargs)
            return thread.submit(run_backward, *args, **kwargs).result()

        backward_order._reached.clear()  # a real device keeps its thread
        with mock.patch("torch.autograd._engine_run_backward", on_that_thread):
            yield
