"""Private kernels of weave_fusion: tensors in, tensors out."""

import hashlib
from pathlib import Path


def fingerprint() -> str:
    """Of this package's source as it is on disk now."""
    sources = sorted(Path(__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:12]


# Taken before any other module here is read. While the two agree, the code in memory is the code on disk.
FINGERPRINT_AT_IMPORT = fingerprint()
