"""Finds the compiled modules, and says why when one can't be used.

The build runs this file too, for fingerprint(), so it imports nothing but the standard library.
"""

import hashlib
import importlib
from pathlib import Path
from types import ModuleType

_CHECKOUT_SOURCES = Path(__file__).parents[2] / "csrc"


class Unavailable(Exception):
    """A device has no usable kernels. The message is the cause."""


class NotYet(Unavailable):
    """The cause will pass, so the next call should ask again."""


def load(device: str) -> ModuleType:
    """Return the module for "cpu" or "cuda". It is top-level, so a checkout can't shadow it."""
    name = f"_ddpnorm_{device}"
    try:
        module = importlib.import_module(name)
    except ImportError as error:
        raise Unavailable(_build_failure(name) or f"{name} can't be imported: {error}") from error
    in_checkout = (_CHECKOUT_SOURCES / "kernels.h").exists()
    if in_checkout and module.fingerprint != fingerprint(_CHECKOUT_SOURCES, device):
        raise Unavailable(f"{module.__file__} is stale: csrc has changed, so run `pip install .`")
    return module


def _build_failure(name: str) -> str | None:
    try:
        cause = importlib.import_module("_ddpnorm_build").failures.get(name)
    except ImportError:
        return None
    return cause and f"{name} was not built: {cause}"


def fingerprint(csrc: Path, device: str) -> str:
    """Return a digest of the shared sources and those in `csrc / device`."""
    digest = hashlib.sha256()
    for path in sorted([*csrc.glob("*"), *csrc.glob(f"{device}/*")]):
        if path.suffix in (".h", ".cpp", ".cu", ".cuh"):
            digest.update(path.name.encode() + path.read_bytes())
    return digest.hexdigest()[:16]
