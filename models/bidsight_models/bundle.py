"""A trained model on disk: a folder with one ONNX graph, its features and a manifest."""

import hashlib
import os
import shutil
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import msgspec

from bidsight_models.errors import BundleError
from bidsight_models.features import Feature
from bidsight_models.folders import exchange, write_durably
from bidsight_models.manifest import FORMAT_VERSION, Manifest

MANIFEST = "manifest.json"
FEATURES = "features.json"
GRAPH = "model.onnx"
REPORT = "report.html"
REMEDY = "Copy the whole folder again, or train anew."


class _Header(msgspec.Struct):
    format_version: int


@dataclass(frozen=True)
class Bundle:
    """A bundle in memory. Make one with `seal` or `read`."""

    manifest_json: bytes
    features_json: bytes
    graph: bytes

    @cached_property
    def manifest(self) -> Manifest:
        """With defaults for the fields that the release which trained it did not have."""
        return msgspec.json.decode(self.manifest_json, type=Manifest)

    @cached_property
    def features(self) -> tuple[Feature, ...]:
        """Parsed on first use, so that a process that only hands bundles on stays small."""
        return msgspec.json.decode(self.features_json, type=tuple[Feature, ...])

    @classmethod
    def seal(cls, manifest: Manifest, features: tuple[Feature, ...], graph: bytes) -> Bundle:
        """Bind the parts together with checksums and a version."""
        files = {FEATURES: msgspec.json.encode(features), GRAPH: graph}
        manifest = msgspec.structs.replace(
            manifest, checksums={name: _digest(data) for name, data in files.items()}
        )
        manifest = msgspec.structs.replace(
            manifest, version=_version(msgspec.json.encode(manifest))
        )
        return cls(msgspec.json.format(msgspec.json.encode(manifest)), files[FEATURES], graph)

    @classmethod
    def read(cls, path: str | os.PathLike[str]) -> Bundle:
        """Load the bundle at `path`, after checking every byte of it."""
        folder = Path(path)
        bundle = cls(_read_manifest(folder), _read(folder / FEATURES), _read(folder / GRAPH))
        for name, data in ((FEATURES, bundle.features_json), (GRAPH, bundle.graph)):
            if _digest(data) != bundle.manifest.checksums.get(name):
                raise BundleError(f"{folder / name} is damaged: its checksum is wrong. {REMEDY}")
        return bundle

    def write(self, path: str | os.PathLike[str], extras: Mapping[str, bytes] = {}) -> None:
        """Put the bundle at `path` in one step. The one that it replaces becomes `path.previous`.

        `extras` are further files for the folder, such as the report. They have no checksum.
        """
        folder = check_destination(path)
        folder.parent.mkdir(parents=True, exist_ok=True)
        files = {
            **extras,
            FEATURES: self.features_json,
            GRAPH: self.graph,
            MANIFEST: self.manifest_json,
        }
        with tempfile.TemporaryDirectory(dir=folder.parent, prefix=f".{folder.name}.") as scratch:
            staged = Path(scratch) / "bundle"
            write_durably(staged, files)
            if not (folder / MANIFEST).exists():
                staged.rename(folder)
                return
            exchange(staged, folder)
            shutil.rmtree(_previous(folder), ignore_errors=True)
            staged.rename(_previous(folder))


def check_destination(path: str | os.PathLike[str]) -> Path:
    """Resolve `path`, and refuse it if writing a bundle there would remove anything else."""
    folder = Path(path).resolve()
    for place in (folder, _previous(folder)):
        if place.is_file():
            raise BundleError(f"{place} is a file, and a bundle is a folder. Choose another path.")
        names = {entry.name for entry in place.glob("[!.]*")}
        if foreign := names - {MANIFEST, FEATURES, GRAPH, REPORT}:
            raise BundleError(
                f"{place} holds {min(foreign)}, which is no part of a bundle and would be lost. "
                "Move it, or choose another path."
            )
        if place.exists() and MANIFEST not in names and any(place.iterdir()):
            raise BundleError(f"{place} is neither empty nor a bundle. Choose another path.")
    return folder


def roll_back(path: str | os.PathLike[str]) -> Bundle:
    """Swap the bundle at `path` with the one that it replaced, and return the latter."""
    folder = Path(path).resolve()
    if not _previous(folder).exists():
        raise BundleError(f"There is nothing to roll back to: {_previous(folder)} does not exist.")
    restored = Bundle.read(_previous(folder))
    exchange(_previous(folder), folder)
    return restored


def _previous(folder: Path) -> Path:
    return folder.with_name(f"{folder.name}.previous")


def _read_manifest(folder: Path) -> bytes:
    file = folder / MANIFEST
    if not file.is_file():
        raise BundleError(
            f"{folder} is not a bundle: it has no {MANIFEST}. "
            "Give the folder that `bidsight train --out` wrote."
        )
    data = _read(file)
    try:
        found = msgspec.json.decode(data, type=_Header).format_version
        if found != FORMAT_VERSION:
            raise BundleError(
                f"{file} has format version {found}, and this Bidsight reads version "
                f"{FORMAT_VERSION}. Upgrade Bidsight."
            )
        manifest = msgspec.json.decode(data, type=Manifest)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise BundleError(f"{file} is damaged: {error}. {REMEDY}") from None
    if manifest.version != _version(data):
        raise BundleError(f"{file} is damaged: it was changed after training. {REMEDY}")
    return data


def _read(file: Path) -> bytes:
    try:
        return file.read_bytes()
    except OSError as error:
        raise BundleError(f"{file} can't be read: {error.strerror}. {REMEDY}") from None


def _version(manifest: bytes) -> str:
    """The digest of a manifest's fields as stored, whatever fields later releases add."""
    fields = msgspec.json.decode(manifest) | {"version": ""}
    return _digest(msgspec.json.encode(fields, order="sorted"))[:12]


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
