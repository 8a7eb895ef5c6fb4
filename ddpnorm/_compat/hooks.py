"""A module's hooks, which torch has no way to list."""

from collections.abc import Callable
from typing import Any

from torch import nn
from torch.nn.modules import module as _module

# Torch numbers hooks from 0 in each process, so a later one could replace one that was unpickled.
LASTING, PASSING = -1, -2


def put_hooks_first(
    module: Any, key: int, before: Callable[..., None], after: Callable[..., None]
) -> None:
    """Call `before(module, args, kwargs)` and, even on an error, `after(module, args, output)`."""
    module._forward_pre_hooks_with_kwargs[key] = module._forward_hooks_always_called[key] = True
    for hooks, hook in ((module._forward_pre_hooks, before), (module._forward_hooks, after)):
        hooks[key] = hook
        hooks.move_to_end(key, last=False)


def remove_hooks(module: nn.Module, key: int) -> None:
    module._forward_pre_hooks.pop(key, None)
    module._forward_hooks.pop(key, None)
    module._forward_pre_hooks_with_kwargs.pop(key, None)
    module._forward_hooks_always_called.pop(key, None)


def is_hooked(module: nn.Module) -> bool:
    """Return whether a module's calls are compiled, or have any hook but the LASTING pair."""
    own = module.__dict__  # which is far quicker than a module's attributes
    before, after = own["_forward_pre_hooks"], own["_forward_hooks"]
    if (before or after) and len(before) + len(after) > (LASTING in before) + (LASTING in after):
        return True
    return bool(
        own["_backward_hooks"] or own["_backward_pre_hooks"] or "_compiled_call_impl" in own
    )


def has_global_hooks() -> bool:
    return bool(
        _module._global_forward_pre_hooks
        or _module._global_forward_hooks
        or _module._global_backward_hooks
        or _module._global_backward_pre_hooks
    )
