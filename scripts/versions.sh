#!/usr/bin/env bash
# Runs the tests on the lowest versions that pyproject.toml declares, or on the newest Python that has a build of torch.
# Usage: scripts/versions.sh lowest|newest [pytest's arguments]
# It needs micromamba. Environments are kept in build/versions, or in $STREAMBATCH_ENVIRONMENTS.
set -euo pipefail
cd "$(dirname "$0")/.."

which=${1:-}
case $which in
    lowest) pins=$("${PYTHON:-python3}" scripts/lowest_versions.py) ;;
    newest) pins="" ;;
    *) echo "Usage: $0 lowest|newest [pytest's arguments]" >&2; exit 2 ;;
esac
shift

pinned() { sed -n "s/^$1==/==/p" <<<"$pins"; }

environment=${STREAMBATCH_ENVIRONMENTS:-$PWD/build/versions}/$which
python_pin=$(pinned python)
base=("python${python_pin/==/=}" "pytorch-cpu$(pinned torch)" uv)
if [ "$(cat "$environment/base.txt" 2>/dev/null)" != "${base[*]}" ]; then
    micromamba create --yes --quiet --prefix "$environment" --override-channels --channel conda-forge "${base[@]}"
    echo "${base[*]}" >"$environment/base.txt"
fi

# torch stays conda-forge's CPU build: the one on PyPI brings gigabytes of CUDA.
printf '%s\n' torch torchvision torchaudio >"$environment/excluded.txt"
sed '/^python==/d' <<<"$pins" >"$environment/pins.txt"
# datasets caps fsspec at the release of its day, and no release of it suits our lowest fsspec and pyarrow together.
sed -n '/^fsspec==/p' <<<"$pins" >"$environment/forced.txt"
"$environment/bin/uv" pip install --quiet --upgrade --python "$environment/bin/python" \
    --excludes "$environment/excluded.txt" --constraints "$environment/pins.txt" --overrides "$environment/forced.txt" \
    --editable ".[all,test]"

"$environment/bin/python" -c 'import sys, torch; print("Python", sys.version.split()[0], "torch", torch.__version__)'
exec "$environment/bin/python" -m pytest --quiet "$@"
