#!/usr/bin/env bash
set -euo pipefail
cd "$(dirname "$0")/.."
bash scripts/setup.sh "[test]"
.venv/bin/pytest --numprocesses auto --maxprocesses 8 --dist worksteal --quiet "$@"
