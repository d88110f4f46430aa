#!/usr/bin/env bash
# Runs clang-format, ruff, mypy, shellcheck and clang-tidy over all the code, and checks that no include points up the
# layers. With --fix it formats first. With --deep the analyzer follows longer paths, which takes several times as long.
set -euo pipefail
# shellcheck source=scripts/setup.sh
source "$(dirname "$0")/setup.sh"
cd "$root"

need_bench_packages
need_test_packages
need_packages git clang-format-14 clang-tidy-22 shellcheck g++-aarch64-linux-gnu
need_python scripts/requirements.txt
need_cuda
need_llama_source
need_intel headers

files() { git ls-files -z --cached --others --exclude-standard "$@"; }
sources() { files '*.c' '*.cpp' '*.h' '*.cu' '*.cuh'; }

if [[ ${1-} == --fix ]]; then
  sources | xargs -0 clang-format-14 -i
  "$venv/bin/ruff" format
fi
sources | xargs -0 clang-format-14 --dry-run --Werror
sources | xargs -0 "$venv/bin/python" scripts/layers.py
"$venv/bin/ruff" format --check
"$venv/bin/ruff" check
"$venv/bin/mypy"
files '*.sh' .ci/run | xargs -0 shellcheck --external-sources

cmake -G Ninja -B build-lint -DSYMFUSE_UNITY=OFF -DSYMFUSE_BUILD_TESTS=ON -DSYMFUSE_BUILD_BENCH=ON -DSYMFUSE_CUDA=ON \
  -DSYMFUSE_BUILD_PYTHON=ON -DPython_EXECUTABLE="$venv/bin/python" -DSYMFUSE_LLAMA_SOURCE="$llama_source" \
  --log-level=WARNING >/dev/null
sed -i 's/ -fira-region=one//' build-lint/compile_commands.json # Clang does not know it.
ln -sf "$(g++ -print-file-name=include)"/{omp.h,sanitizer} build-lint/ # Clang has its own in other packages.

mode=shallow
if [[ ${1-} == --deep ]]; then mode=deep; fi
tidy=(clang-tidy-22 --quiet --extra-arg={-isystem"$root/build-lint",-Xclang,-analyzer-config,-Xclang,mode=$mode})
files '*.c' '*.cpp' '*.cu' ':!*neon.cpp' ':!tests/planted_race.cpp' | xargs -0 -n 1 -P "$(nproc)" "${tidy[@]}" -p build-lint
# Two files that this build leaves out.
"${tidy[@]}" tests/planted_race.cpp -- -std=c++20 -Iinclude -Itests
"${tidy[@]}" src/kernels/cpu/neon.cpp -- -std=c++20 -Iinclude -Isrc --target=aarch64-linux-gnu -march=armv8.2-a+dotprod
say "All linters passed."
