"""Runs a page's commands as a reader would, but on a free port."""

import os
import re
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

from tests.service.harness import wait_for
from tests.service.learning.parts import free_port

ROOT = Path(__file__).parents[2]
ADDRESS = "127.0.0.1:8000"

_BLOCK = re.compile(r"^(<!-- not run.*\n)?```(sh|python)\n((?s:.*?))^```$", re.MULTILINE)
_NEVER_RUN = re.compile(
    r"^(git|make|docker) |pip install|-m benchmarks|bidsight demo", re.MULTILINE
)
_SERVER = re.compile(r"^ *(?=.*bidsight serve\b)", re.MULTILINE)
_PREAMBLE = """set -euo pipefail
curl() { command curl --fail --noproxy '*' "$@"; }
"""


def blocks(page):
    """The language and text of each block that can run.

    Installs, Docker, benchmarks and the demo are passed over, and so is a block under a line
    `<!-- not run: why -->`.
    """
    return [
        (language, code)
        for marked, language, code in _BLOCK.findall(page.read_text())
        if not (marked or _NEVER_RUN.search(code))
    ]


class Terminal(ExitStack):
    """A block that starts a service leaves it running, until the next such block or the end."""

    def __init__(self, folder):
        super().__init__()
        self._folder, self._port = folder, free_port()
        self._serving = False
        self._environment = {
            **os.environ,
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "BIDSIGHT_PORT": str(self._port),
            "BIDSIGHT_DRAIN": "0",
        }

    def localize(self, code):
        """The code for this machine. If it calls a service and none runs, `model` is served."""
        if ADDRESS in code and not self._serving:
            self.run("bidsight serve model")
        code = code.replace(ADDRESS, f"127.0.0.1:{self._port}").replace("0.0.0.0", "127.0.0.1")
        code = re.sub(r"bidsight simulate [^#\n]*", r"\g<0> --rows 12000 ", code)
        return re.sub(r"\bLOG\b", "bids.csv", re.sub(r"\bBUNDLE\b", "model", code))

    def run(self, code):
        """Run a shell block, and return what it printed."""
        elsewhere = set(re.findall(r"\w://([^/\s'\"]+)", code)) - {ADDRESS}
        assert not elsewhere, f"Mark this block as not run, since it names {elsewhere}:\n{code}"
        script = _PREAMBLE + _SERVER.sub("exec ", self.localize(code), count=1)
        if serves := _SERVER.search(code):
            self.close()
        log = self._folder / (".service.log" if serves else ".command.log")
        with log.open("w") as output:
            process = subprocess.Popen(
                ["bash", "-c", script],
                cwd=self._folder,
                env=self._environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )
        if serves:
            self.callback(process.wait)
            self.callback(process.terminate)
            wait_for(lambda: process.poll() is not None or "Serving model" in log.read_text())
            self._serving = process.poll() is None
            assert self._serving, code + log.read_text()
        else:
            assert process.wait() == 0, code + log.read_text()
        return log.read_text()
