"""Lets a compiled graph notice a stale cached weight.

Dynamo can't read a tensor's version, but it reads a module's attribute again before each call.
"""

from typing import Any

# The CachedWeights of each open block, by the block's `id`.
blocks: dict[int, list[Any]] = {}


def __getattr__(name: str) -> bool:
    if name != "of_every_block":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return all(cached.is_fresh() for block in list(blocks.values()) for cached in block)
