import re
import shutil
import subprocess
import sys

import polars as pl
import pytest

from tests.docs.pages import ROOT, Terminal, blocks
from tests.service.harness import serve, wait_for

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
RUN_ELSEWHERE = {"analyses.md"}


@pytest.fixture
def folder(auctions, bundle_path, tmp_path, monkeypatch):
    """What the pages take a reader to have: two logs, a model, and the examples."""
    log = auctions.log()
    log.head(12_000).write_csv(tmp_path / "bids.csv")
    log.tail(10_000).with_columns(pctr=pl.lit(0.01)).write_csv(tmp_path / "later.csv")
    shutil.copytree(bundle_path, tmp_path / "model")
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if blocks(page) and page.name not in RUN_ELSEWHERE],
    ids=lambda page: page.name,
)
def test_a_pages_code_runs_from_top_to_bottom(page, folder):
    names = {}
    with Terminal(folder) as terminal:
        for language, code in blocks(page):
            if language == "sh":
                assert "Traceback" not in terminal.run(code)
            else:
                exec(compile(terminal.localize(code), page.name, "exec"), names)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_between_pages_lead_somewhere():
    broken = []
    for page in PAGES:
        for name, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text()):
            target = page.parent / name if name else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {name}#{anchor}")
    assert not broken


def test_the_example_bidders_wins_and_clicks_are_learned(bundle_path):
    with serve(bundle_path, "--attribution-window", "2s", env={"BIDSIGHT_TOKEN": "a"}) as service:
        output = subprocess.check_output(
            [sys.executable, ROOT / "examples" / "bidder.py", service.url],
            env={"BIDSIGHT_TOKEN": "a"},
            text=True,
        )
        _, wins, clicks = map(int, re.findall(r"\d+", output))
        assert wins > 100
        wait_for(lambda: service.status()["online"]["wins"] == wins)
        assert service.status()["online"]["outcomes"] == clicks
