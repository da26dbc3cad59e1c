"""Whether the workers' interpreter has one working torchft."""

import os
import subprocess
import sys
from collections.abc import Iterator

from ftjobs.model.config import RunConfig
from ftjobs.model.findings import Finding
from ftjobs.model.tested_versions import TESTED, untested

# It imports nothing of ftjobs, which this interpreter may lack.
_LIST_DISTRIBUTIONS = f"""
from importlib.metadata import distributions
for name in {list(TESTED)}:
    print(*{{name + "==" + found.version for found in distributions(name=name)}})
"""


def check_software(config: RunConfig) -> Iterator[Finding]:
    """Imports torchft in another process, because the import can crash."""
    imported = _run_python("import torchft", config)
    advice = None
    if imported.returncode != 0:
        error = (imported.stderr.strip().splitlines() or ["it crashed"])[-1]
        remedy = "install torch and torchft-nightly for this interpreter"
        if {**os.environ, **config.env}.get("TORCHFT_USE_OTEL", "false") != "false":
            remedy = "unset TORCHFT_USE_OTEL, which breaks the import"
        elif "opentelemetry" in imported.stderr:
            remedy = "run: pip install 'opentelemetry-sdk<1.46'"
        advice = f"{error}; {remedy}"
    yield Finding("torchft imports", advice)

    releases = _run_python(_LIST_DISTRIBUTIONS, config).stdout.split()
    found = [release for release in releases if release.startswith("torchft")]
    advice = (
        "they overwrite each other's files; run `pip uninstall torchft torchft-nightly`, "
        "then install one of them"
    )
    subject = f"only one distribution of torchft is installed: {', '.join(found) or 'none'}"
    yield Finding(subject, advice if len(found) > 1 else None)
    yield from untested(releases)


def _run_python(code: str, config: RunConfig) -> subprocess.CompletedProcess[str]:
    command = [config.python or sys.executable, "-c", code]
    env = {**os.environ, **config.env}
    return subprocess.run(command, env=env, capture_output=True, text=True, errors="replace")
