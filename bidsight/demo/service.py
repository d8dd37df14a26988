"""Runs `bidsight serve` for as long as the demo needs it."""

import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from bidsight_models.errors import ServiceError
from bidsight_service.learning.supervise import tether

ATTRIBUTION_WINDOW = "1s"


@contextmanager
def running_service(bundle: Path) -> Iterator[str]:
    """Yield the URL of a service on a free loopback port, with a private Redis if there is one."""
    # The user's own settings could point it at a Redis that real bids depend on.
    environment = {
        name: value
        for name, value in os.environ.items()
        if not name.upper().startswith("BIDSIGHT_")
    }
    with tempfile.TemporaryDirectory(prefix="bidsight-demo-") as state:
        log = Path(state, "service.log")
        command = [sys.executable, "-P", "-m", "bidsight", "serve", str(bundle.absolute())]
        command += ["--port", "0", "--drain", "0", "--state", state]
        command += ["--attribution-window", ATTRIBUTION_WINDOW]
        with log.open("w") as output:
            process = subprocess.Popen(
                command,
                env=environment,
                stdout=output,
                stderr=output,
                start_new_session=True,
                preexec_fn=tether(),
            )
        try:
            while not (ready := re.search(r"Serving model \w+ on (\S+) ", log.read_text())):
                if process.poll() is not None:
                    raise ServiceError(f"The service did not start. It said:\n{log.read_text()}")
                time.sleep(0.05)
            yield ready[1]
        finally:
            process.terminate()
            process.wait()
