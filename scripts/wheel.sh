#!/usr/bin/env bash
# Builds the Python package's portable wheels, with conda-forge's compiler and the headers of an old C library.
set -euo pipefail
# shellcheck source=scripts/setup.sh
source "$(dirname "$0")/setup.sh"

usage() {
  cat <<'USAGE'
usage: scripts/wheel.sh [--out FOLDER] [3.11] [3.12]

Builds wheels for x86-64 Linux with glibc 2.28 or later: one for Python 3.11, and one for 3.12 and all later releases.
They go into FOLDER, which is dist by default. It needs micromamba, and installs the rest into build-wheel.
SYMFUSE_CUDA=OFF leaves out the CUDA back end.
USAGE
}

work=$root/build-wheel
tools=$work/tools

need_toolchain() {
  # This build of hwloc's libxml2 is the one without ICU, which would bring a libstdc++.
  need_conda "$tools" gxx_linux-64=12.4 sysroot_linux-64=2.28 pkgconf cli11=2.3 fmt=9.1 nlohmann_json=3.12 \
    'libhwloc=2.13=default*' 'libxml2-16=2.15.3=hf2a90c1*' libxml2-devel zlib openssl=3.6 asio=1.36
  # Only to compile against, so the oldest UCX that will do. This Open MPI has PMIx's headers, and libpmix has none.
  need_conda "$work/ucx" --no-deps ucx=1.13.1
  need_conda "$work/pmix" --no-deps openmpi=5.0.0 libxml2
  export CXX=$tools/bin/x86_64-conda-linux-gnu-g++ PKG_CONFIG=$tools/bin/pkgconf CMAKE_PREFIX_PATH=$tools
  export PKG_CONFIG_LIBDIR=$tools/lib/pkgconfig:$work/ucx/lib/pkgconfig:$work/pmix/lib/pkgconfig
  export CXXFLAGS='' LDFLAGS=-Wl,-rpath-link,$tools/lib PKG_CONFIG_PATH=''
  export SYMFUSE_CUDA=${SYMFUSE_CUDA:-ON}
  if [[ $SYMFUSE_CUDA != OFF ]]; then need_cuda; fi
}

# Both wheels come from one build folder, so the second compiles only its extension module.
build_wheel() {
  local python=$work/python$1
  need_conda "$python" "python=$1" pip
  "$python/bin/python" -m pip install --quiet --root-user-action ignore --requirement "$root/scripts/wheel-requirements.txt"
  rm -rf "$work/untagged"
  say "Building the wheel for Python $1"
  PATH=$python/bin:$PATH CMAKE_BUILD_PARALLEL_LEVEL=${CMAKE_BUILD_PARALLEL_LEVEL:-$(nproc)} \
    "$python/bin/python" -m pip wheel --quiet --no-deps --no-build-isolation --wheel-dir "$work/untagged" "$root" \
    -C build-dir="$work/build" -C wheel.py-api=cp312 -C cmake.define.SYMFUSE_PORTABLE_WHEEL=ON
  # It refuses the tag to a wheel that needs anything newer.
  PATH=$python/bin:$PATH auditwheel repair --plat manylinux_2_28_x86_64 --only-plat --wheel-dir "$out" "$work"/untagged/*.whl
}

out=$root/dist
pythons=()
while (($#)); do
  case $1 in
    --out) out=${2:?--out needs a folder} && shift ;;
    3.11 | 3.12) pythons+=("$1") ;;
    -h | --help) usage && exit ;;
    *) say "unknown argument: $1" && usage >&2 && exit 2 ;;
  esac
  shift
done
((${#pythons[@]})) || pythons=(3.11 3.12)

need_toolchain
for version in "${pythons[@]}"; do build_wheel "$version"; done
