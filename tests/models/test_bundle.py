import json
import shutil

import pytest

from bidsight_models import bundle as bundles
from bidsight_models import folders
from bidsight_models.bundle import Bundle, roll_back
from bidsight_models.errors import BundleError


@pytest.fixture
def folder(bundle_path, tmp_path):
    return shutil.copytree(bundle_path, tmp_path / "model")


def test_a_bundle_is_one_graph_and_json(bundle_path):
    names = {path.name for path in bundle_path.iterdir()}
    assert names == {"manifest.json", "features.json", "model.onnx", "report.html"}
    manifest = json.loads((bundle_path / "manifest.json").read_text())
    assert manifest["format_version"] == 1
    assert set(manifest["checksums"]) == {"features.json", "model.onnx"}


def test_the_graph_holds_no_source_path(bundle_path):
    assert b".py" not in Bundle.read(bundle_path).graph[:20_000]


def test_writing_and_reading_give_the_same_bundle(bundle_path, tmp_path):
    bundle = Bundle.read(bundle_path)
    bundle.write(tmp_path / "deep" / "copy")
    assert Bundle.read(tmp_path / "deep" / "copy") == bundle


@pytest.mark.parametrize("name", ["manifest.json", "features.json", "model.onnx"])
@pytest.mark.parametrize("damage", ["cut", "flip", "remove"])
def test_damage_is_named(folder, name, damage):
    file = folder / name
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 0x81
    if damage == "remove":
        file.unlink()
    else:
        file.write_bytes(data if damage == "flip" else data[: len(data) // 2])
    with pytest.raises(BundleError, match=name):
        Bundle.read(folder)


@pytest.mark.parametrize(
    ("change", "message"),
    [({"kappa": 3.0}, "changed after training"), ({"format_version": 2}, "Upgrade Bidsight")],
)
def test_an_edited_manifest_is_refused(folder, change, message):
    file = folder / "manifest.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    with pytest.raises(BundleError, match=message):
        Bundle.read(folder)


def test_a_reformatted_manifest_still_opens(folder):
    file = folder / "manifest.json"
    manifest = json.loads(file.read_text())
    file.write_text(json.dumps(manifest, sort_keys=True))
    assert Bundle.read(folder).manifest.version == manifest["version"]


def test_rolling_back_swaps_with_the_replaced_bundle(folder, other_bundle_path):
    old, new = Bundle.read(folder), Bundle.read(other_bundle_path)
    with pytest.raises(BundleError, match="nothing to roll back"):
        roll_back(folder)
    new.write(folder)
    assert Bundle.read(folder) == new
    assert roll_back(folder) == old == Bundle.read(folder)
    assert roll_back(folder) == new


def test_an_interrupted_write_leaves_the_old_bundle_whole(folder, other_bundle_path, monkeypatch):
    def interrupted(place, files):
        folders.write_durably(place, dict(list(files.items())[:1]))
        raise KeyboardInterrupt

    old = Bundle.read(folder)
    monkeypatch.setattr(bundles, "write_durably", interrupted)
    with pytest.raises(KeyboardInterrupt):
        Bundle.read(other_bundle_path).write(folder)
    assert Bundle.read(folder) == old
    assert list(folder.parent.iterdir()) == [folder]


@pytest.mark.parametrize("name", ["notes.txt", ".git", "report.html"])
def test_other_files_are_never_replaced(bundle_path, tmp_path, name):
    (tmp_path / name).write_text("mine")
    with pytest.raises(BundleError, match="another path"):
        Bundle.read(bundle_path).write(tmp_path)
    assert (tmp_path / name).read_text() == "mine"
