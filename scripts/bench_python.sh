#!/usr/bin/env bash
# Builds the Python package and runs one of its benchmarks, with its arguments: `pytorch` (the default), `pretrained` or
# `pretrained_attention`. PES=N runs it on N PEs.
set -euo pipefail
# shellcheck source=scripts/setup.sh
source "$(dirname "$0")/setup.sh"

name=pytorch
if [[ ${1-} =~ ^(pytorch|pretrained|pretrained_attention)$ ]]; then name=$1 && shift; fi

need_bench_packages
need_python "$root/scripts/requirements.txt"
need_python "$root/tests/python/requirements.txt"
build python symfuse_python
build bench bench_python_floor
PYTHONPATH=$root/build/python exec "$root/build/bin/symfuse" run -n "${PES-1}" "$venv/bin/python" "$root/bench/$name.py" "$@"
