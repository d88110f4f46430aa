#!/usr/bin/env bash
# Installs the peers, builds the benchmarks and runs them. The arguments go to bench/run.py.
set -euo pipefail
# shellcheck source=scripts/setup.sh
source "$(dirname "$0")/setup.sh"

need_bench_packages
need_python "$root/bench/requirements.txt"
build bench
exec "$venv/bin/python" "$root/bench/run.py" "$@"
