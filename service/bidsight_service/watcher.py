"""Noticing a new bundle at a path."""

from pathlib import Path

from bidsight_models.bundle import Bundle
from bidsight_models.errors import BundleError

POLL_INTERVAL = 0.25


class BundleWatcher:
    """Follows a path, and remembers the last good bundle that it held."""

    def __init__(self, path: Path, bundle: Bundle | None = None) -> None:
        """Given a `bundle` to start from, it leaves the path to the first poll."""
        self.path = path
        self._seen = set() if bundle else self._stamp()
        self.bundle = bundle or Bundle.read(path)
        self.fallback: Bundle | None = None
        """The bundle before it, where one is kept in case this one doesn't run."""
        self.refusal: str | None = None
        """What is wrong with the bundle that is at the path now."""

    def changed(self) -> bool:
        """Whether the files have been touched since the last poll."""
        return self._stamp() != self._seen

    def poll(self) -> Bundle | None:
        """Return each new bundle once, and raise `BundleError` once for each bad one."""
        if not self.changed():
            return None
        self._seen = self._stamp()
        try:
            bundle = Bundle.read(self.path)
        except BundleError as error:
            if self.changed():  # It was replaced while being read, so the next poll judges it.
                return None
            self.refusal = str(error)
            raise
        self.refusal = None
        if bundle.manifest.version == self.bundle.manifest.version:
            return None
        self.bundle = bundle
        return bundle

    def _stamp(self) -> set[tuple[int, int, int]]:
        try:
            stats = [file.stat() for file in self.path.iterdir()]
        except OSError:
            return set()
        return {(stat.st_ino, stat.st_size, stat.st_ctime_ns) for stat in stats}
