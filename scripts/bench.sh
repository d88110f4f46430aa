#!/usr/bin/env bash
# Installs the peers, builds the benchmarks and runs them. The arguments go to bench/run.py.
set -euo pipefail
# shellcheck source=scripts/setup.sh
source "$(dirname "$0")/setup.sh"

need_bench_packages
need_python "$root/bench/requirements.txt"
need_kt_kernel
isa=${SYMFUSE_ISA:-auto}
build_ggml native
if [[ $isa =~ ^(portable|avx2|avx512|avx512bf16)$ ]]; then # ggml gets the same cap.
  build_ggml "$isa"
  export LD_LIBRARY_PATH=$root/build-ggml/$isa/bin${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
fi
build bench
exec "$venv/bin/python" "$root/bench/run.py" "$@"
