#!/usr/bin/env bash
# Installs what is missing, and runs the linters over all the code.
set -euo pipefail
# shellcheck source=scripts/setup.sh
source "$(dirname "$0")/setup.sh"

usage() {
  cat <<'USAGE'
usage: scripts/lint.sh [--fix] [--deep] [quick] [tidy]

  quick    clang-format, ruff, mypy, shellcheck, and a check that no include points up the layers (a default)
  tidy     clang-tidy, on each file by itself (a default)
  --fix    formats first
  --deep   the analyzer follows longer paths, which takes several times as long
USAGE
}

files() { git ls-files -z --cached --others --exclude-standard "$@"; }
sources() { files '*.c' '*.cpp' '*.h' '*.cu' '*.cuh'; }

stage_format() {
  sources | xargs -0 clang-format-14 -i
  "$venv/bin/ruff" format
}

stage_quick() {
  sources | xargs -0 clang-format-14 --dry-run --Werror
  sources | xargs -0 "$venv/bin/python" scripts/layers.py
  "$venv/bin/ruff" format --check
  "$venv/bin/ruff" check
  "$venv/bin/mypy"
  files '*.sh' .ci/run | xargs -0 shellcheck --external-sources
}

stage_tidy() {
  cmake -G Ninja -B build-lint -DSYMFUSE_UNITY=OFF -DSYMFUSE_BUILD_TESTS=ON -DSYMFUSE_BUILD_BENCH=ON -DSYMFUSE_CUDA=ON \
    -DSYMFUSE_BUILD_PYTHON=ON -DPython_EXECUTABLE="$venv/bin/python" -DSYMFUSE_LLAMA_SOURCE="$llama_source" \
    --log-level=WARNING >/dev/null
  sed -i 's/ -fira-region=one//' build-lint/compile_commands.json # Clang does not know it.
  ln -sf "$(g++ -print-file-name=include)"/{omp.h,sanitizer} build-lint/ # Clang has its own in other packages.

  local tidy=(clang-tidy-22 --quiet --extra-arg={-isystem"$root/build-lint",-Xclang,-analyzer-config,-Xclang,mode="$mode"})
  files '*.c' '*.cpp' '*.cu' ':!*neon.cpp' ':!tests/planted_race.cpp' | xargs -0 -n 1 -P "$(nproc)" "${tidy[@]}" -p build-lint
  # Two files that this build leaves out.
  "${tidy[@]}" tests/planted_race.cpp -- -std=c++20 -Iinclude -Itests
  "${tidy[@]}" src/kernels/cpu/neon.cpp -- -std=c++20 -Iinclude -Isrc --target=aarch64-linux-gnu -march=armv8.2-a+dotprod
}

mode=shallow
first=()
stages=()
for word in "$@"; do
  case $word in
    --fix) first=(format) ;;
    --deep) mode=deep ;;
    quick | tidy) stages+=("$word") ;;
    -h | --help) usage && exit ;;
    *) say "unknown argument: $word" && usage >&2 && exit 2 ;;
  esac
done
((${#stages[@]})) || stages=(quick tidy)

cd "$root"
need_bench_packages
need_test_packages
need_packages git clang-format-14 clang-tidy-22 shellcheck g++-aarch64-linux-gnu
need_python scripts/requirements.txt
need_cuda
need_llama_source
need_intel headers
for stage in "${first[@]}" "${stages[@]}"; do "stage_$stage"; done
say "These linters passed: ${stages[*]}."
