"""Process-wide settings. The command line applies them, and importing the package does not."""

import ctypes
import logging
import platform
import warnings

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
# Warnings about libraries' code or about our loaders, which a user cannot act on.
_NOISE = (
    r".*isinstance\(treespec, LeafSpec\)",
    r"The number of training batches .* is smaller than the logging interval",
    r"\s*Unable to serialize instance",
    r"You're resuming from a checkpoint that ended before the epoch ended",
)


def set_up_process() -> None:
    # Have glibc reuse freed blocks. Mapping a large gradient anew at each step is slow.
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 128 * 2**20)
        mallopt(_M_TRIM_THRESHOLD, 512 * 2**20)

    import lightning  # noqa: F401  It sets its own log levels when it is first imported.

    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    for message in _NOISE:
        warnings.filterwarnings("ignore", message)
