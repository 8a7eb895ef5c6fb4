"""Accessors for torch's private names, and for what differs between its releases.

A private function or class is looked up with find(), so that losing it costs speed or one feature.
"""

import functools
import pkgutil
import warnings
from collections.abc import Callable
from typing import Any

import torch

# Every name that has been asked for, and whether this torch has it.
found: dict[str, bool] = {}


def find(name: str) -> Any:
    """Return the object with this dotted name, or None."""
    try:
        value = pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        value = None
    found[name] = value is not None
    return value


def find_or_warn(name: str, stand_in: Callable[..., Any], loss: str) -> Any:
    """Return the function of this name, or else `stand_in`, whose first use warns of `loss`."""

    def warn_and_call(*args: Any, **kwargs: Any) -> Any:
        warn_missing(name, loss)
        return stand_in(*args, **kwargs)

    return find(name) or warn_and_call


@functools.cache
def warn_missing(name: str, loss: str) -> None:
    warnings.warn(f"{describe_missing(name)}, so {loss}", stacklevel=3)


def describe_missing(name: str) -> str:
    return f"ddpnorm needs {name}, which torch {torch.__version__} lacks"
