"""What kind of tensor this is, who else holds it, and the cheap ways to make and use one."""

import contextlib
import functools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from . import find, find_or_warn, warn_missing

_DISPATCH_KEYS = "torch._C._dispatch_keys"
_dispatch_keys = find(_DISPATCH_KEYS)
_TensorGuards = find("torch._C._dynamo.guards.TensorGuards")
_empty_strided_cpu = find("torch._C._dynamo.guards._empty_strided_cpu")
_empty_strided_cuda = find("torch._C._dynamo.guards._empty_strided_cuda")

_count_storage_users = find("torch._C._storage_Use_Count")  # 2.6: CUDA builds only
COUNTS_ALIASES = _count_storage_users is not None
_count_users = find("torch.Tensor._use_count")
_copy_all = find("torch._foreach_copy_")

_PLAIN_KEY = re.compile(r"ADInplaceOrView|(Autograd|Autocast)?(CPU|CUDA|MPS|XPU)")
_PLAIN_TYPES = frozenset({Tensor, nn.Parameter, type(None)})

# A tensor's sizes or its strides, with None where any will do.
Pattern = Sequence[int | None]

suggest_memory_format: Callable[[Tensor], torch.memory_format] = find_or_warn(
    "torch._prims_common.suggest_memory_format",
    lambda tensor: torch.contiguous_format,
    "a slice of a channels-last batch gives a contiguous output",
)
_is_fake = find_or_warn(
    "torch._subclasses.fake_tensor.is_fake",
    lambda tensor: True,
    "a synchronized layer treats an input of a tensor subclass as it does a compiled one",
)
_without_overrides = find_or_warn(
    "torch._C.DisableTorchFunctionSubclass",
    contextlib.nullcontext,
    "the statistics of a tensor subclass are of that subclass too",
)

# The public forms of these two are several times slower.
mark_written: Callable[[Sequence[Tensor]], None] = (
    find("torch._C._increment_version") or torch.autograd.graph.increment_version
)
current_stream: Callable[[int], int] = find("torch._C._cuda_getCurrentRawStream") or (
    lambda device: torch.cuda.current_stream(device).cuda_stream
)


def first_unusual(tensors: Iterable[Tensor]) -> str | None:
    """Describe the first tensor whose memory isn't simply its values, if there is one.

    The dispatch keys tell of everything at once: sparse, meta, batched, negated, zero and so on.
    """
    if _dispatch_keys is None:
        warn_missing(_DISPATCH_KEYS, "its layers run on torch's operators, more slowly")
        return f"a torch without {_DISPATCH_KEYS}"
    for tensor in tensors:
        if type(tensor) not in _PLAIN_TYPES:
            return f"a {type(tensor).__name__}"
        for key in re.findall(r"\w+", str(_dispatch_keys(tensor)))[1:]:
            if not _PLAIN_KEY.fullmatch(key):
                return f"a {key} tensor"
    return None


def are_plain(tensors: Iterable[Tensor | None]) -> bool:
    """Return whether none of these is a subclass, other than a parameter."""
    return _PLAIN_TYPES.issuperset(map(type, tensors))


def tensors_in(tree: Any) -> list[Tensor]:
    """Return the tensors in nested lists, tuples and dicts, far faster than torch's pytree does."""
    if isinstance(tree, Tensor):
        return [tree]
    if not isinstance(tree, (list, tuple, dict)):
        return []
    tensors = []
    for item in tree.values() if isinstance(tree, dict) else tree:
        tensors += [item] if isinstance(item, Tensor) else tensors_in(item)
    return tensors


def are_equal(one: Tensor, other: Tensor) -> bool:
    """Return whether two tensors have one type, shape and device, and the same values and NaNs."""
    if (one.shape, one.dtype, one.device) != (other.shape, other.dtype, other.device):
        return False
    return bool(((one == other) | (one.isnan() & other.isnan())).all())


def is_capturing(tensor: Tensor) -> bool:
    """Return whether a CUDA graph is recording work on this tensor, so the host can't read it."""
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


def is_fake(tensor: Tensor) -> bool:
    """Return whether this is a compiler's stand-in or a meta tensor, and so has no values."""
    if torch.compiler.is_compiling() or tensor.is_meta:
        return True
    return type(tensor) not in _PLAIN_TYPES and _is_fake(tensor)


def is_readable(tensor: Tensor) -> bool:
    """Return False for a compiler's stand-in, a subclass or a meta tensor. This test is cheap."""
    return not torch.compiler.is_compiling() and type(tensor) in _PLAIN_TYPES and not tensor.is_meta


def without_subclass(tensor: Tensor) -> Tensor:
    """Return the same values and graph as a plain tensor, unless a subclass holds those values.

    An input's subclass spreads to its statistics, and may index those as it does a batch.
    """
    if type(tensor) is Tensor:
        return tensor
    with _without_overrides():  # Dynamo can't follow as_subclass(Tensor)
        return torch.ops.aten.alias(tensor)


def matcher(
    tensors: Sequence[Tensor], sizes: Sequence[Pattern], strides: Sequence[Pattern]
) -> Callable[..., bool]:
    """Return a test that its arguments are of the same kinds as `tensors`, and fit the patterns.

    Two may be one tensor only where they were in `tensors`. Dynamo's guard does all that in a tenth
    of the time that reading the attributes takes.
    """
    repeats = _repeats(tensors)
    if repeats != list(range(len(tensors))):  # a guard refuses to see one tensor twice
        each = [matcher([t], [n], [s]) for t, n, s in zip(tensors, sizes, strides, strict=True)]
        return lambda *others: (
            _repeats(others) == repeats
            and all(test(other) for test, other in zip(each, others, strict=True))
        )
    try:
        return _TensorGuards(
            *tensors,
            dynamic_dims_sizes=[list(pattern) for pattern in sizes],
            dynamic_dims_strides=[list(pattern) for pattern in strides],
        ).check
    except (TypeError, AttributeError):  # it has gone, or has changed
        types, kinds = list(map(type, tensors)), list(map(_kind, tensors))
        return lambda *others: (
            _repeats(others) == repeats
            and list(map(type, others)) == types
            and list(map(_kind, others)) == kinds
            and all(map(_fits, (other.shape for other in others), sizes))
            and all(map(_fits, (other.stride() for other in others), strides))
        )


def _repeats(tensors: Sequence[Tensor]) -> list[int]:
    """Return, for each tensor, the position where it first appears."""
    first: dict[int, int] = {}
    return [first.setdefault(id(tensor), index) for index, tensor in enumerate(tensors)]


def _kind(tensor: Tensor) -> tuple[Any, ...]:
    keys = str(_dispatch_keys(tensor))  # on 2.6 the sets themselves never compare equal
    return keys, tensor.dtype, tensor.device, tensor.requires_grad, tensor.dim()


def _fits(numbers: Sequence[int], pattern: Pattern) -> bool:
    return all(wanted in (None, number) for number, wanted in zip(numbers, pattern, strict=True))


def allocator(
    sizes: Sequence[int],
    dtype: torch.dtype,
    device: torch.device,
    layout: torch.memory_format = torch.contiguous_format,
) -> Callable[[], Tensor]:
    """Return a function that makes an empty tensor, by Inductor's short cut where that is safe."""
    strides = torch.empty(sizes, device="meta", memory_format=layout).stride()
    return _strided_allocator(tuple(sizes), strides, dtype, device)


def allocator_like(example: Tensor) -> Callable[[], Tensor]:
    """Return such a function for `empty_like(example)`, where `example` is dense."""
    return _strided_allocator(tuple(example.shape), example.stride(), example.dtype, example.device)


def _strided_allocator(
    sizes: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> Callable[[], Tensor]:
    if device.type == "cpu" and _empty_strided_cpu is not None:
        return functools.partial(_empty_strided_cpu, sizes, strides, dtype)
    anywhere = functools.partial(torch.empty_strided, sizes, strides, dtype=dtype, device=device)
    if device.type != "cuda" or _empty_strided_cuda is None or not torch.cuda.is_initialized():
        return anywhere
    index = device.index

    def on_gpu() -> Tensor:
        if torch.cuda.current_device() == index:  # the short cut takes no device
            return _empty_strided_cuda(sizes, strides, dtype)
        return anywhere()

    return on_gpu


def version(tensor: Tensor) -> int | None:
    """Return how often a tensor has been written, or None if it keeps no count."""
    try:
        return tensor._version
    except (RuntimeError, AttributeError):  # the first is for a tensor made in inference mode
        return None


_preserving_version = find_or_warn(
    "torch.autograd._unsafe_preserve_version_counter",
    contextlib.nullcontext,
    "a backward may raise after a protected module's write through .data",
)


@contextlib.contextmanager
def as_if_written(tensor: Tensor) -> Iterator[None]:
    """Within this, a node that has saved the tensor raises when it asks for it."""
    with _preserving_version(tensor):
        mark_written([tensor])
        yield


def stamp(tensor: Tensor) -> tuple[int | None, int]:
    """Return a tensor's version and address. A write changes one or the other."""
    try:
        return tensor._version, tensor.data_ptr() if type(tensor) in _PLAIN_TYPES else 0
    except (RuntimeError, AttributeError):
        return version(tensor), address(tensor)


def address(tensor: Tensor) -> int:
    """Return where a tensor's values are, or 0 if it is a tracer's or a transform's stand-in."""
    try:
        return tensor.data_ptr() if type(tensor) in _PLAIN_TYPES else 0
    except RuntimeError:
        return 0


# Under saved-tensor hooks, older torch unpacks a leaf as a stand-in whose death unhooks the leaf.
UNPACKING_REMOVES_HOOKS = torch.__version__ < "2.13"


def off_the_leaf(tensor: Any) -> Any:
    """Return a tensor with the same values and gradient, which is safe to save."""
    is_at_risk = tensor is not None and tensor.requires_grad and tensor.is_leaf
    return tensor.view_as(tensor) if is_at_risk and tensor.layout == torch.strided else tensor


def has_gradient_hooks(parameter: Tensor) -> bool:
    return bool(getattr(parameter, "_backward_hooks", True))


def has_accumulation_hooks(parameter: Tensor) -> bool:
    return bool(getattr(parameter, "_post_accumulate_grad_hooks", None))


def has_optimizer_in_backward(parameter: Tensor) -> bool:
    return hasattr(parameter, "_in_backward_optimizers")


def is_dtensor(tensor: Tensor) -> bool:
    # Importing the class would slow every start-up. A proxy of torch.fx has every attribute.
    return isinstance(tensor, Tensor) and hasattr(tensor, "device_mesh")


def is_partitioned(parameter: Tensor | None) -> bool:
    """Return whether DeepSpeed's ZeRO-3 gathers and frees this parameter's values."""
    return hasattr(parameter, "ds_id")


def from_weak_reference(tensor: Tensor | None) -> Tensor | None:
    """Take back a tensor that only C++ has been holding. Older torch must be told."""
    if tensor is not None and hasattr(tensor, "_fix_weakref"):
        tensor._fix_weakref()
    return tensor


def view_base(tensor: Tensor) -> Tensor | None:
    return tensor._base


def may_be_saved_itself(tensor: Tensor) -> bool:
    """Return whether a graph may hold the tensor or a view of it. A `state_dict` holds neither."""
    return _count_users is None or _count_users(tensor) > 1


def may_be_saved(tensor: Tensor, known_aliases: int = 0) -> bool:
    """Return whether anything else, such as an autograd graph, holds the tensor or its memory.

    `known_aliases` is how many other tensors the caller itself holds on that memory.
    """
    if _count_storage_users is None or may_be_saved_itself(tensor):
        return True
    try:
        storage = tensor.untyped_storage()
    except RuntimeError:  # it is sparse, say
        return True
    known = 2 + known_aliases  # `tensor` and `storage` are two
    return bool(_count_storage_users(storage._cdata) > known)


def copy_all(targets: list[Tensor], sources: list[Tensor]) -> None:
    """Copy in one call, since a Python loop over a model's buffers would show in every step."""
    if targets and _copy_all:
        _copy_all(targets, sources)
    else:
        for target, source in zip(targets, sources, strict=True):
            target.copy_(source)


map_tensors = find_or_warn(
    "torch.utils._pytree.tree_map_only",
    lambda kind, function, tree: function(tree) if isinstance(tree, kind) else tree,
    "backward(inputs=...) needs every rank to use one of those parameters",
)
