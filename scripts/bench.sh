#!/usr/bin/env bash
# Installs the peers, builds the benchmarks and runs them. The arguments go to bench/run.py.
# `scaling`, as the first word, needs no peer. The words after it go to bench/scaling.py.
# `llama`, as the first word, compares llama.cpp with and without symfuse. The words after it go to bench/llama_run.py.
# `gpu` times a MoE block beside a stand-in for a GPU. The words after it go to bench/llama_gpu.py.
# `types` times every GGUF type beside ggml, and rewrites the table in docs/formats.md.
# `generation` compares Transformers on symfuse with stock llama.cpp. The words after it go to bench/generation.py.
set -euo pipefail
# shellcheck source=scripts/setup.sh
source "$(dirname "$0")/setup.sh"

use_peers() { cmake -S "$root" --preset bench -DSYMFUSE_BENCH_PEERS="$1" "${@:2}" --log-level=WARNING >/dev/null; }
isa_is_capped() { [[ ${SYMFUSE_ISA-} =~ ^(portable|avx2|avxvnni|avx512|avx512bf16)$ ]]; }

# The stock program and the back end.
build_both_llamas() {
  need_build_packages
  need_packages python3-venv
  need_python "$root/bench/requirements.txt"
  build_llama llama-bench llama-batched-bench llama-imatrix llama-perplexity llama-quantize ggml-rpc-server
  if isa_is_capped; then build_ggml "$SYMFUSE_ISA"; else build_ggml native; fi
  build_llama_backend
}

if [[ ${1-} == scaling ]]; then
  need_build_packages
  need_packages python3
  use_peers OFF
  build bench symfuse_cli bench_scaling
  exec python3 "$root/bench/scaling.py" "${@:2}"
fi

if [[ ${1-} == types ]]; then
  need_build_packages
  need_packages python3
  for isa in native avx2 avxvnni; do build_ggml $isa; done
  use_peers OFF
  build bench symfuse_cli bench_formats
  exec python3 "$root/bench/format_table.py" "${@:2}"
fi

if [[ ${1-} == llama ]]; then
  need_packages iproute2
  build_both_llamas
  exec "$venv/bin/python" "$root/bench/llama_run.py" "${@:2}"
fi

if [[ ${1-} == gpu ]]; then
  need_test_packages
  build_both_llamas
  cmake -S "$root" --preset test --log-level=WARNING >/dev/null
  ninja -C "$root/build" ggml-paced >&2
  exec "$venv/bin/python" "$root/bench/llama_gpu.py" "${@:2}"
fi

if [[ ${1-} == generation ]]; then
  need_build_packages
  need_packages python3-venv python3-dev
  need_python "$root/scripts/requirements.txt"
  build python symfuse_python
  build_both_llamas
  PYTHONPATH=$root/build/python exec "$venv/bin/python" "$root/bench/generation.py" "${@:2}"
fi

need_bench_packages
need_python "$root/bench/requirements.txt"
need_kt_kernel
build_ggml native
if isa_is_capped; then # ggml gets the same cap.
  build_ggml "$SYMFUSE_ISA"
  export LD_LIBRARY_PATH=$root/build-ggml/$SYMFUSE_ISA/bin${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
fi
targets=(all)
if [[ " $* " == *" intel "* ]]; then
  need_intel everything
  targets+=(bench_intel)
fi
if command -v micromamba >/dev/null; then
  need_conda "$root/build-peers" openmpi=5.0 ucx=1.22 'onednn=3.13=omp*' openblas=0.3.34
  need_conda "$root/build-highway" --no-deps libhwy=1.4 # Its own OpenMP and C++ runtimes would hide PyTorch's.
  use_peers ON -Dhwy_DIR="$root/build-highway/lib/cmake/hwy"
else
  say "Going on with this system's Open MPI, oneDNN, OpenBLAS and Highway. Current ones need micromamba: https://mamba.readthedocs.io"
  use_peers ON
fi
need_python "$root/scripts/requirements.txt"
build python symfuse_python
build bench "${targets[@]}"
exec "$venv/bin/python" "$root/bench/run.py" "$@"
