"""Schemathesis sends what the OpenAPI document allows, and what it doesn't."""

import subprocess
import sys
from pathlib import Path

from tests.service.harness import serve

CHECKS = (
    "not_a_server_error,status_code_conformance,content_type_conformance,"
    "response_schema_conformance"
)


def test_no_request_gets_a_500_or_a_reply_that_breaks_the_schema(bundle_path, tmp_path):
    with serve(bundle_path) as service:
        command = [Path(sys.executable).with_name("schemathesis"), "run", "--checks", CHECKS]
        options = ["--max-examples=25", "--seed=0", "--phases=examples,fuzzing", "--mode=all"]
        run = subprocess.run(
            [*command, *options, "--suppress-health-check=all", f"{service.url}/openapi.json"],
            cwd=tmp_path,
            capture_output=True,
            text=True,
        )
        assert run.returncode == 0, run.stdout + run.stderr
        assert service.metric("bidsight_scored_rows_total") > 0
        assert "Traceback" not in service.log()
