#!/usr/bin/env bash
# Feeds the commands that ftjobs builds to torchtitan's own config loaders. Needs no GPU.
# Usage: check.sh [VERSION...]. PYTHON names the interpreter; torchtitan 0.4 needs 3.11 or later.
set -euo pipefail
cd "$(dirname "$0")/../.."

(($#)) || set -- 0.4.0 0.2.2
for version in "$@"; do
    venv=.venv-torchtitan-$version
    if [[ ! -e $venv/ready ]]; then
        "${PYTHON:-python3}" -m venv "$venv"
        "$venv/bin/pip" install --quiet torch==2.13.0
        # torchtitan imports triton, which a CPU build of torch does not bring.
        "$venv/bin/pip" install --quiet torch==2.13.0 "torchtitan==$version" triton \
            torchft-nightly 'opentelemetry-sdk<1.46' pydantic pyyaml
        touch "$venv/ready"
    fi
    PYTHONPATH=$PWD "$venv/bin/python" tests/torchtitan/check_loader.py
done
