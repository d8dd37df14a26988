"""Writing and replacing whole folders so that a crash leaves either the old or the new one."""

import ctypes
import os
import sys
from collections.abc import Mapping
from pathlib import Path

_CURRENT_FOLDER = -100  # AT_FDCWD
_SWAP = 2  # RENAME_EXCHANGE on Linux, RENAME_SWAP on macOS


def write_durably(folder: Path, files: Mapping[str, bytes]) -> None:
    """Create `folder` with these files, and wait until the disk has them."""
    folder.mkdir()
    for name, data in files.items():
        (folder / name).write_bytes(data)
    for path in (*folder.iterdir(), folder):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def exchange(first: Path, second: Path) -> None:
    """Swap two folders: in one step, or by three renames where the file system can't (NFS)."""
    libc = ctypes.CDLL(None)
    if sys.platform == "darwin":
        failed = libc.renamex_np(bytes(first), bytes(second), _SWAP)
    else:
        failed = libc.renameat2(
            _CURRENT_FOLDER, bytes(first), _CURRENT_FOLDER, bytes(second), _SWAP
        )
    if failed:
        aside = second.rename(second.with_name(f"{second.name}.{os.getpid()}.replaced"))
        first.rename(second)
        aside.rename(first)
