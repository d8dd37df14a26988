"""Places to write to."""

import tempfile
from pathlib import Path

from bidsight_models.errors import InputError


def make_room(path: Path) -> None:
    """Create the folder that is to hold `path`, or refuse it before any long work."""
    folder = path.resolve().parent
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        cause = "it is a file" if isinstance(error, FileExistsError) else error.strerror
        raise InputError(
            f"{path} can't be written in the folder {folder} ({cause}). Choose another place."
        ) from None
