#!/usr/bin/env bash
# Installs what is missing, and builds and runs the tests.
set -euo pipefail
# shellcheck source=scripts/setup.sh
source "$(dirname "$0")/setup.sh"

# Up to GCC 13, the leak checker misreads a loaded module's thread-local block at some addresses, and crashes at exit.
export ASAN_OPTIONS=intercept_tls_get_addr=0${ASAN_OPTIONS:+:$ASAN_OPTIONS}

usage() {
  cat <<'USAGE'
usage: scripts/test.sh [--full] [STAGE...]

  release   the whole suite, the program, the installed package, and AVX-512 under SIMDe (a default)
  python    the Python package, with PyTorch and Transformers (a default)
  oldest    the same with the oldest PyTorch and Transformers that the package allows
  tsan      the protocols under ThreadSanitizer, and the races planted for it
  asan      a part of the suite under AddressSanitizer and UndefinedBehaviorSanitizer
  nvcc      compiles the CUDA back end
  cuda      does so too, and tests it on emulated GPUs under the same two sanitizers
  neon      the kernels for aarch64, under qemu
  tls       the tests of faults and of the MoE layer again, with SYMFUSE_TRANSPORT=tls
  ucx       the same with SYMFUSE_TRANSPORT=ucx, and those that the release stage runs over TLS
  fuzz      the rendezvous's handshake and parsers, and the client of torchrun's store, under libFuzzer, for a few seconds
  faults    1,000 seeded kills and stops, of which the release stage runs 32
  apart     a build in which every file is compiled on its own, which finds a missing include
  llama     the back end for llama.cpp on small models, and in conda-forge's llama-server if micromamba is there
  vulkan    that back end beside llama.cpp's for Vulkan, on Mesa's software driver
  --full    every stage but vulkan, unless some are named, the whole suite under the sanitizers and over both wires, and
            for Python also the wheels, installs from git and into conda, PyTorch's distributed tests, Inductor and a
            pretrained model; for llama.cpp also the pinned server, with 200 seeded kills and stops of its workers
USAGE
}

run_ctest() {
  local folder=$1
  shift
  ctest --test-dir "$folder" --parallel "$(nproc)" --output-on-failure --no-tests=error "$@"
}

stage_release() {
  need_python tests/python/requirements.txt & # For torchrun.
  build test
  wait $!
  run_ctest build
  "$venv/bin/pytest" -q "${marked[@]}" --ignore tests/python --ignore tests/llama
}

stage_python() {
  need_python tests/python/requirements.txt
  build python symfuse_python
  "$venv/bin/pytest" -q -rs "${marked[@]}" tests/python
}

stage_oldest() {
  build python symfuse_python
  local venv=$root/build-venv-oldest
  need_python tests/python/oldest/requirements.txt
  "$venv/bin/pytest" -q -rs -m '' --ignore tests/python/test_wheel.py tests/python
}

stage_tsan() {
  build tsan
  # It follows one process, so the tests that fork PEs are left to the other stages.
  local only=(--exclude-regex 'Faults|Init\.|Processes|Errors|Network\.|Traffic')
  $full || only=(--tests-regex '/(shm|delayed)$|Planted|ThreadPool|Bits.*Alone|Skew|Lanes')
  run_ctest build-tsan "${only[@]}"
}

stage_asan() {
  if $full; then
    SYMFUSE_FULL_TESTS=ON build asan # Only then does the preset build the OpenSHMEM library.
    run_ctest build-asan
    # The sanitizer probes an object through a pipe, and calls it invalid where a test leaves no descriptor for one.
    LSAN_OPTIONS=suppressions=$root/tests/leaks.supp:print_suppressions=0 SYMFUSE_PROGRAM=build-asan/bin/symfuse \
      "$venv/bin/pytest" -q tests/cli -k 'not too_few_descriptors'
  else
    build asan kernels_test runtime_test ops_test
    run_ctest build-asan --exclude-regex 'delayed$|BackToBack|Idle|Traffic|Any.*network$'
  fi
}

stage_nvcc() {
  need_cuda
  SYMFUSE_CUDA=ON build test symfuse_cuda
}

stage_cuda() {
  stage_nvcc
  SYMFUSE_CUDA=ON build asan emulated_gpu_test symfuse_cli
  local only=()
  $full || only=(--exclude-regex 'AwkwardInput.*/[^S]|LongRows|Outgrows|Skew|EveryTeam')
  run_ctest build-asan --label-regex cuda "${only[@]}"
  EMULATED_GPUS=$root/build-asan/lib/emulated SYMFUSE_PROGRAM=build-asan/bin/symfuse \
    "$venv/bin/pytest" -q tests/cli/test_cuda.py
}

stage_neon() {
  if [[ $(uname -m) == aarch64 ]]; then
    say "The release stage runs the NEON kernels natively."
    return
  fi
  need_packages g++-aarch64-linux-gnu qemu-user googletest
  cmake -G Ninja -S tests/kernels/cross -B build-neon --log-level=WARNING >/dev/null
  ninja -C build-neon -j "$(nproc)" >&2
  run_ctest build-neon
}

# run_over WIRE SKIPPED: the tests whose names do not match SKIPPED, with everything on the network.
run_over() {
  build test
  local only=(--label-regex 'runtime_test|ops_test' --exclude-regex "$2")
  $full || only+=(--tests-regex 'Faults|Moe\.(Any|NoTokens|Skew|ACapacity)|Reductions|Network\.')
  SYMFUSE_TRANSPORT=$1 run_ctest build "${only[@]}"
}

# Tests that name their transport have run over TLS already.
stage_tls() { run_over tls '[/_](shm|delayed|network)$|Network\.|Lanes|Traffic'; }
stage_ucx() { run_over ucx '[/_](shm|delayed)$|Lanes'; }

stage_fuzz() {
  need_packages clang-14 libclang-rt-14-dev
  cmake -G Ninja -S tests/fuzz -B build-fuzz -DCMAKE_CXX_COMPILER=clang++-14 --log-level=WARNING >/dev/null
  ninja -C build-fuzz -j "$(nproc)" >&2
  local seconds=10
  if $full; then seconds=30; fi
  for fuzzer in build-fuzz/{rendezvous,store}_fuzzer; do
    "$fuzzer" -max_total_time=$seconds -max_len=2500 -len_control=0 -use_value_profile=1 -verbosity=0 \
      -print_final_stats=1 -artifact_prefix=build-fuzz/
  done
}

stage_faults() {
  build test runtime_test
  SYMFUSE_FAULT_TRIALS=1000 run_ctest build --tests-regex RandomFaults
}

stage_apart() {
  need_cuda
  # Without optimization, since it is never run.
  cmake -G Ninja -B build-apart -DCMAKE_BUILD_TYPE=None -DSYMFUSE_UNITY=OFF -DSYMFUSE_BUILD_TESTS=ON -DSYMFUSE_CUDA=ON \
    --log-level=WARNING >/dev/null
  ninja -C build-apart -j "$(nproc)" symfuse_shmem emulated_cuda gpu_tests >&2
}

# The arguments are further targets of llama.cpp.
build_llama_tests() {
  need_python tests/llama/requirements.txt
  build_llama llama ggml-rpc-server "$@"
  need_conda_llama
  cmake --preset test -DSYMFUSE_LLAMA_SOURCE="$llama_source" -DSYMFUSE_GGML_VERSION= --log-level=WARNING >/dev/null
  ninja -C build -j "$(nproc)" ggml-symfuse ggml-symfuse-conda ggml-paced llama_logits >&2
}

stage_llama() {
  local programs=() trials=9
  if $full; then programs=(llama-server llama-finetune) trials=200; fi
  build_llama_tests "${programs[@]}"
  SYMFUSE_FAULT_TRIALS=$trials "$venv/bin/pytest" -q -rs "${marked[@]}" tests/llama --ignore tests/llama/test_vulkan.py
}

stage_vulkan() {
  need_packages mesa-vulkan-drivers
  build_ggml_for_gpu vulkan
  build_llama_tests
  "$venv/bin/pytest" -q -m '' tests/llama/test_vulkan.py
}

full=false
marked=(-m 'not full')
stages=()
for word in "$@"; do
  case $word in
    --full) full=true marked=(-m '') ;;
    release | python | oldest | tsan | asan | nvcc | cuda | neon | tls | ucx | fuzz | faults | apart | llama | vulkan)
      stages+=("$word")
      ;;
    -h | --help) usage && exit ;;
    *) say "unknown argument: $word" && usage >&2 && exit 2 ;;
  esac
done
if ((${#stages[@]} == 0)); then
  stages=(release python)
  if $full; then stages+=(oldest tsan asan cuda neon tls ucx fuzz faults apart llama); fi
fi

cd "$root"
need_test_packages
need_python scripts/requirements.txt
for stage in "${stages[@]}"; do
  say "== $stage"
  "stage_$stage"
done
