"""Lets Dynamo make one graph for calls inside a checkpoint, and another for the rest.

Dynamo guards a module's attribute by reading it again before each call of the graph, and reading
`in_checkpoint` looks at the stack.
"""

from . import checkpoints


def __getattr__(name: str) -> bool:
    if name != "in_checkpoint":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if not checkpoints.may_be_in_checkpoint():
        return False
    recording, replaying, _ = checkpoints.find_regions()
    return bool(recording) or replaying is not None
