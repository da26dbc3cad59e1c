#!/usr/bin/env bash
# Smoke-tests other releases of torch, each with the newest torchft that pip offers.
# Usage: torch_versions.sh [VERSION...]. Each gets an environment of its own, of about 6 GB.
set -euo pipefail
cd "$(dirname "$0")/.."

(($#)) || set -- 2.11.0 2.14.1
for version in "$@"; do
    venv=.venv-torch-$version
    "${PYTHON:-python3}" -m venv "$venv"
    "$venv/bin/pip" install --quiet "torch==$version" --editable . \
        hypothesis kubernetes pytest pytest-timeout pytest-xdist
    "$venv/bin/pytest" -m 'smoke and not gpu' tests/e2e
done
