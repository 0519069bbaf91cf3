#!/usr/bin/env bash
# Usage: download_and_convert.sh NAME [options of `ocl-data convert`]
# Raw data goes to data/NAME, and shards to $DATASET_PREFIX or outputs, under the current folder.
set -euo pipefail

checkout=$(cd "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")/../.." && pwd)
if command -v ocl-data >/dev/null; then
  exec ocl-data convert "$@"
elif [ -x "$checkout/.venv/bin/ocl-data" ]; then
  exec "$checkout/.venv/bin/ocl-data" convert "$@"
elif python3 -c 'import importlib.metadata as m; m.version("ocl_data")' 2>/dev/null; then
  exec python3 -m ocl_data.cli convert "$@"
fi
echo "Error: ocl_data is not installed. Run 'make install' in $checkout." >&2
exit 1
