"""Ties a compiled module to its sources. The build runs this file too, so it imports no torch."""

import hashlib
from pathlib import Path


def fingerprint(csrc: Path, device: str) -> str:
    """A digest of the shared sources and those in `csrc / device`."""
    digest = hashlib.sha256()
    for path in sorted([*csrc.glob("*"), *csrc.glob(f"{device}/*")]):
        if path.suffix in (".h", ".cpp", ".cu", ".cuh"):
            digest.update(path.name.encode() + path.read_bytes())
    return digest.hexdigest()[:16]
