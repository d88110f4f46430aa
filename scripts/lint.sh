#!/usr/bin/env bash
# Runs clang-format, ruff, mypy, shellcheck and clang-tidy over all the code. With --fix it formats first.
set -euo pipefail
# shellcheck source=scripts/setup.sh
source "$(dirname "$0")/setup.sh"
cd "$root"

need_bench_packages
need_test_packages
need_packages git clang-format-14 clang-tidy-14 libomp-14-dev shellcheck g++-aarch64-linux-gnu
need_python scripts/requirements.txt
need_cuda
need_llama_source

files() { git ls-files -z --cached --others --exclude-standard "$@"; }

if [[ ${1-} == --fix ]]; then
  files '*.c' '*.cpp' '*.h' '*.cu' '*.cuh' | xargs -0 clang-format-14 -i
  "$venv/bin/ruff" format
fi
files '*.c' '*.cpp' '*.h' '*.cu' '*.cuh' | xargs -0 clang-format-14 --dry-run --Werror
"$venv/bin/ruff" format --check
"$venv/bin/ruff" check
"$venv/bin/mypy"
files '*.sh' .ci/run | xargs -0 shellcheck --external-sources

cmake -G Ninja -B build-lint -DSYMFUSE_BUILD_TESTS=ON -DSYMFUSE_BUILD_BENCH=ON -DSYMFUSE_CUDA=ON \
  -DSYMFUSE_BUILD_PYTHON=ON -DPython_EXECUTABLE="$venv/bin/python" -DSYMFUSE_LLAMA_SOURCE="$llama_source" \
  --log-level=WARNING >/dev/null
sed -i 's/ -fira-region=one//' build-lint/compile_commands.json # Clang does not know it.
{
  files '*.c' '*.cpp' ':!*neon.cpp' ':!tests/planted_race.cpp' ':!*/cuda/*'
  find build-lint -name 'unity_*.cxx' -print0
} | xargs -0 "$venv/bin/python" scripts/tidy.py build-lint
# Two files that this build leaves out.
tidy() { clang-tidy-14 --quiet "$@" 2> >(grep -v ' generated.$' >&2); }
tidy tests/planted_race.cpp -- -std=c++20 -Iinclude -Itests
tidy src/kernels/cpu/neon.cpp -- -std=c++20 -Iinclude -Isrc --target=aarch64-linux-gnu -march=armv8.2-a+dotprod
say "All linters passed."
