#!/usr/bin/env bash
# Tests and times the CUDA back end on a machine that has a GPU, and need have no compiler and no network.
set -uo pipefail
# shellcheck source=scripts/setup.sh
source "$(dirname "$0")/setup.sh"

usage() {
  cat <<'USAGE'
usage: scripts/gpu-check.sh --pack [FOLDER]   where there are a compiler and micromamba: builds everything into FOLDER
       scripts/gpu-check.sh [FOLDER]          where there is a GPU: runs it, for under 9 minutes

FOLDER is build-gpu-check by default. The run needs NVIDIA's driver, cuBLASLt 13, compute-sanitizer, and PyTorch and
NumPy in $PYTHON (python3), which is Python 3.12. It goes on after a failure and ends with a table. Its log is $LOG
(FOLDER/log.txt). The exit status is 0 if nothing failed. $PARTS chooses among workloads, benchmarks, tests and
sanitizers, which all run by default.
USAGE
}

pack_programs() {
  SYMFUSE_CUDA=ON build test symfuse_cli gpu_test bench_gpu
  mkdir -p "$folder/bin" "$folder/lib"
  cp "$root"/build/bin/{symfuse,gpu_test} "$folder/bin"
  cp "$root"/build/lib/lib{symfuse-cuda,bench_gpu}.so "$folder/lib"
  # Every Linux has the C and C++ libraries, and cuBLASLt is too large to carry.
  ldd "$folder"/bin/* | awk '$2 == "=>" && $1 !~ /^lib(c|m|dl|rt|pthread|stdc\+\+|gcc_s)\.so/ { print $3 }' | sort -u |
    xargs cp --dereference --target-directory "$folder/lib"
}

# The portable wheel, and what tests/python/test_gpu.py imports beside PyTorch and NumPy.
pack_python() {
  local pip=("$root/build-wheel/python3.12/bin/python" -m pip install --quiet --root-user-action ignore --no-compile
    --only-binary :all: --platform manylinux_2_28_x86_64 --target "$folder/python")
  rm -rf "$folder/python"
  SYMFUSE_CUDA=ON "$root/scripts/wheel.sh" --out "$scratch" 3.12
  "${pip[@]}" --no-deps "$scratch"/*.whl cloudpickle ml_dtypes
  "${pip[@]}" --upgrade pytest
}

pack() {
  set -e
  need_test_packages
  need_cuda
  pack_programs
  pack_python
  say "Packed $(du -sh "$folder" | cut -f 1) into $folder"
}

# step SECONDS NAME COMMAND...: adds a row for the command, unless it succeeds and prints rows of its own.
# A step has its own seconds and those that earlier steps left. So one that hangs takes none from those after it, and
# the run lasts no longer than the sum of all.
step() {
  ((due += $1))
  local limit=$((due > SECONDS ? due - SECONDS : 1)) name=$2 start=$SECONDS output=$scratch/output status=0
  shift 2
  say "== $name"
  timeout --kill-after 3 "$limit" "$@" >"$output" 2>&1 </dev/null || status=$?
  { echo "== $name, within $limit s: $*" && cat "$output"; } >>"$log"
  local own
  mapfile -t own < <(grep -aP '^(pass|FAIL)\t' "$output")
  rows+=("${own[@]}")
  if ((status == 124 || status == 137)); then
    rows+=($'FAIL\t'"$name"$'\t'"stopped after $limit s")
  elif ((status != 0)); then
    rows+=($'FAIL\t'"$name"$'\t'"$(grep -av '^\s*$' "$output" | tail -n 1 | tr '\t' ' ' | cut -c 1-110)")
  elif ((${#own[@]} == 0)); then
    rows+=($'pass\t'"$name"$'\t'"$((SECONDS - start)) s")
  fi
}

# each_test FILTER [WRAPPER...]: runs each test that matches in a process of its own, four at a time.
# shellcheck disable=SC2317  # It is called through bash -c.
each_test() {
  local tests
  tests=$(gpu_test --gtest_list_tests | awk '/^[^ ]/ { suite = $1 } /^ / { print suite $1 }' | grep -E "$1")
  shift
  [[ -n $tests ]] || { echo "no test matches" && return 1; }
  # shellcheck disable=SC2016
  xargs -P 4 -I {} bash -c '"$@" gpu_test --gtest_brief=1 --gtest_filter="$0" || { echo "failed: $0" && exit 1; }' {} "$@" \
    <<<"$tests" | awk '{ print } /^failed: / { names = names " " $2; ++count } END { if (count) print count " failed:" names }'
}
export -f each_test

tests() { step "$1" "$2" bash -o pipefail -c 'each_test "$@"' - "${@:3}"; }

run_workloads() {
  local pes type command
  for pes in 1 2 4; do
    for command in moe matmul-reduce-scatter matmul-all-reduce all-gather-matmul allgather; do
      step 6 "$command --pes $pes" symfuse "$command" --device cuda --pes "$pes"
    done
  done
  for type in fp16 bf16 int8-bf16; do
    step 6 "moe, $type, 64 experts" symfuse moe --device cuda --data-type "$type" -M 200 -K 1000 -N 600 --experts-per-pe 32
  done
  step 6 "matmul-reduce-scatter, int8, odd sizes" symfuse matmul-reduce-scatter --device cuda --type int8 -M 999 -K 777 -N 555
  step 6 topk symfuse topk --device cuda
}

run_benchmarks() {
  step 45 "benchmark, moe" "$python" "$root/bench/gpu.py" "$folder" moe
  local group
  for group in matmul topk allgather; do
    step 15 "benchmark, $group" "$python" "$root/bench/gpu.py" "$folder" "$group"
  done
}

run_tests() {
  # The suite's conftest.py would prefer a package in the checkout's build folder.
  step 35 "the Python package" env PYTHONPATH="$folder/python" PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 \
    "$python" -m pytest -q --noconftest -p no:cacheprovider "$root/tests/python/test_gpu.py"
  tests 45 "tests of the runtime, on 1 to 4 PEs" '^Gpu(Runtime|Faults)'
  tests 50 "tests against the CPU, on 1 to 4 PEs" '^GpuOperators'
  # Their tests of faults would count CUDA's start against the two seconds in which a loss must be reported.
  tests 75 "the CPU's tests of the operators" '^(Collectives|Reductions|Matmul\.|Moe[.EP]|Route|Topk)'
}

run_sanitizers() {
  local sanitize=(env RC_PARAMS="seed=1 max_success=8" compute-sanitizer --error-exitcode 1 --report-api-errors no)
  local kernels='Moe\.(Takes|Quantizing|Int8IsExact)|Route\.Any|Topk\.(AnyShape|LongRows)'
  tests 40 "compute-sanitizer, memcheck" "$kernels|Matmul\.Any|Collectives\.Any" "${sanitize[@]}" --tool memcheck
  # Only our own kernels: cuBLASLt's would take minutes.
  tests 25 "compute-sanitizer, racecheck" "$kernels" "${sanitize[@]}" --tool racecheck --kernel-name kns=symfuse
  tests 20 "compute-sanitizer, synccheck" "$kernels" "${sanitize[@]}" --tool synccheck --kernel-name kns=symfuse
}

run() {
  [[ -x $folder/bin/gpu_test ]] || { say "$folder has no programs; make them with --pack" && exit 2; }
  local wheels part
  python=${PYTHON:-python3}
  due=0
  log=${LOG:-$folder/log.txt}
  rows=()
  : >"$log" || exit 2
  # PyTorch brings a cuBLASLt, and a process can have only one.
  wheels=$("$python" -c 'import site; print(":".join(f"{p}/nvidia/cu13/lib" for p in site.getsitepackages()))')
  export LD_LIBRARY_PATH=$folder/lib${wheels:+:$wheels}:/usr/local/cuda/lib64${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
  export PATH=$folder/bin:$PATH:/usr/local/cuda/bin SYMFUSE_TIMEOUT=20 RC_PARAMS="seed=1 max_success=40"

  # What this leaves is for the first workload, which reads CUDA's libraries from the disk.
  step 25 "the cards" nvidia-smi --list-gpus
  for part in ${PARTS:-workloads benchmarks tests sanitizers}; do
    case $part in
      workloads) run_workloads ;;
      benchmarks) run_benchmarks ;;
      tests) run_tests ;;
      sanitizers) run_sanitizers ;;
      *) say "unknown part: $part" && usage >&2 && exit 2 ;;
    esac
  done

  printf '%s\n' "${rows[@]}" | awk -F '\t' '{ printf "%-5s %-58s %s\n", $1, $2, $3 }' | tee -a "$log"
  ! printf '%s\n' "${rows[@]}" | grep '^FAIL' >/dev/null
}

action=run
case ${1-} in
  -h | --help) usage && exit ;;
  --pack) action=pack && shift ;;
  -*) say "unknown argument: $1" && usage >&2 && exit 2 ;;
esac
folder=$(realpath -m "${1:-$root/build-gpu-check}")
scratch=$(mktemp -d) || exit 2
trap 'rm -r "$scratch"' EXIT
"$action"
