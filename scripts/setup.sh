#!/usr/bin/env bash
# Makes .venv if it is missing, and installs this checkout there with the extras given, such as "[test]".
set -euo pipefail
cd "$(dirname "$0")/.."
[ -x .venv/bin/pip ] || "${PYTHON:-python3}" -m venv .venv
.venv/bin/pip install --quiet --disable-pip-version-check torch==2.13.0
.venv/bin/pip install --quiet --disable-pip-version-check --editable ".${1:-}"
.venv/bin/python -m compileall -q streambatch # As pip does for any install that is not editable.
