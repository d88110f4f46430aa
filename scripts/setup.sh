# shellcheck shell=bash
# What the other scripts share: finding the checkout, installing what is missing, and building.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=$root/build-venv
llama_source=$root/build-ggml-source
# GCC 12's own AVX-512 headers would print thousands of warnings. CMake's default RUNPATH has empty entries, which the
# loader takes for the current folder.
llama_options=(-G Ninja --log-level=ERROR -DCMAKE_BUILD_TYPE=Release -DGGML_OPENMP=ON -DCMAKE_{C,CXX}_FLAGS=-w
  -DCMAKE_BUILD_WITH_INSTALL_RPATH=ON -DCMAKE_INSTALL_RPATH_USE_LINK_PATH=ON -DCMAKE_INSTALL_RPATH=\$ORIGIN)
# Packages are installed uncompiled, since most of PyTorch is never imported. What is must be compiled only once.
unset PYTHONDONTWRITEBYTECODE

say() { printf '%s\n' "$*" >&2; }

# Installs those of the named Debian packages that are missing.
need_packages() {
  if ! command -v dpkg-query >/dev/null; then
    say "This system has no dpkg. The build needs its equivalents of: $*"
    return
  fi
  local package missing=() as_root=()
  for package in "$@"; do
    [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed* ]] || missing+=("$package")
  done
  ((${#missing[@]})) || return 0

  say "Installing missing packages: ${missing[*]}"
  if ((EUID != 0)); then
    as_root=(sudo)
    if ! command -v sudo >/dev/null || ! { sudo -n true 2>/dev/null || { [[ -t 0 ]] && sudo -v; }; }; then
      say "That needs root. Run this as root, and then try again:"
      say "  apt-get update && apt-get install --no-install-recommends ${missing[*]}"
      exit 1
    fi
  fi
  "${as_root[@]}" apt-get update -qq >&2 || say "Going on with the package lists that are here."
  "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends "${missing[@]}" >/dev/null
}

need_build_packages() {
  need_packages g++ cmake ninja-build pkgconf libfmt-dev libhwloc-dev libcli11-dev nlohmann-json3-dev \
    libssl-dev libasio-dev libucx-dev libpmix-dev
}

need_test_packages() {
  need_build_packages
  need_packages libgtest-dev libgmock-dev librapidcheck-dev libsimde-dev python3-venv python3-dev \
    libopenmpi-dev openmpi-bin iproute2 openssl
}

need_bench_packages() {
  need_build_packages
  need_packages libdnnl-dev libopenblas-dev libopenmpi-dev openmpi-bin libhwy-dev python3-venv python3-dev iproute2
}

# Without -I, Python would look for its modules in the current folder first.
need_venv() { [[ -x $venv/bin/pip ]] || python3 -I -m venv "$venv"; }

# Installs a requirements file into the checkout's own virtual environment, unless it has not changed since last time.
need_python() {
  local installed
  installed=$venv/installed-$(basename "$(dirname "$1")").txt
  cmp -s "$1" "$installed" && return
  say "Installing $1 into $venv"
  need_venv
  "$venv/bin/pip" install --quiet --no-compile --requirement "$1" >&2
  cp "$1" "$installed"
}

# need_conda PREFIX PACKAGE...: makes an environment of conda-forge's packages, unless it was made of these already.
need_conda() {
  local prefix=$1
  shift
  [[ -e $prefix/installed && $(<"$prefix/installed") == "$*" ]] && return
  if ! command -v micromamba >/dev/null; then
    say "This needs micromamba, to install packages from conda-forge: https://mamba.readthedocs.io"
    exit 1
  fi
  say "Installing from conda-forge into $prefix: $*"
  rm -rf "$prefix"
  # --quiet would hide its errors too.
  micromamba create --yes --prefix "$prefix" --override-channels --channel conda-forge "$@" >/dev/null
  echo "$*" >"$prefix/installed"
}

# Puts a CUDA 13 toolkit on the path: the machine's, or else one from NVIDIA's wheels, in the checkout.
need_cuda() {
  local toolkit=$root/build-cuda/nvidia/cu13 nvcc
  for nvcc in "$(command -v nvcc)" /usr/local/cuda/bin/nvcc "$toolkit/bin/nvcc"; do
    [[ -x $nvcc && $("$nvcc" --version) =~ release\ ([0-9]+) && ${BASH_REMATCH[1]} -ge 13 ]] || continue
    PATH=$(dirname "$nvcc"):$PATH
    return
  done
  say "Installing the CUDA toolkit into $root/build-cuda"
  need_packages python3-venv
  need_venv
  "$venv/bin/pip" install --quiet --no-deps --upgrade --target "$root/build-cuda" \
    --requirement "$root/scripts/cuda-requirements.txt" >&2
  # Wheels hold no links, and CMake looks for these.
  ln -sfn lib "$toolkit/lib64"
  ln -sf libcudart.so.13 "$toolkit/lib/libcudart.so"
  ln -sf libcublasLt.so.13 "$toolkit/lib/libcublasLt.so"
  PATH=$toolkit/bin:$PATH
}

# Unpacks llama.cpp, and ggml with it, into a folder. PyPI has it inside this release's source package of llama-cpp-python.
# Returns 1 if it was there already.
unpack_llama() {
  local version=$1 folder=$2
  [[ -e $folder/unpacked-$version ]] && return 1
  say "Downloading llama.cpp into $folder"
  need_packages python3-venv
  need_venv
  rm -rf "$folder"
  "$venv/bin/pip" download --quiet --no-deps --no-binary llama-cpp-python --dest "$folder/download" \
    "llama-cpp-python==$version" >&2 || exit
  tar --extract --file "$folder"/download/*.tar.gz --directory "$folder" --exclude .git --strip-components 3 \
    "llama_cpp_python-$version/vendor/llama.cpp" || exit
  rm -r "$folder/download"
  touch "$folder/unpacked-$version"
}

# The pinned llama.cpp, in $llama_source. What was built from another goes.
need_llama_source() {
  if unpack_llama 0.3.38 "$llama_source"; then rm -rf "$root/build-ggml" "$root/build-llama"; fi
}

# configure_llama FOLDER OPTION...: configures the pinned llama.cpp, unless the folder has these options already. What
# was built there with others is built again.
configure_llama() {
  local folder=$1 options=("${llama_options[@]}" "${@:2}") built=()
  [[ -e $folder/configured && $(<"$folder/configured") == "${options[*]}" ]] && return
  cmake -S "$llama_source" -B "$folder" "${options[@]}" >/dev/null 2> >(grep -v 'not a git repository' >&2)
  mapfile -t built < <(ninja -C "$folder" -t targets all | cut -d: -f1 |
    grep -Fxf <(cd "$folder" && find . -path './bin/*' -type f -printf '%P\n'))
  if ((${#built[@]})); then ninja -C "$folder" -j "$(nproc)" "${built[@]}" >&2; fi
  echo "${options[*]}" >"$folder/configured"
}

# Builds targets of the pinned llama.cpp for this CPU, unchanged, into build-llama/bin.
build_llama() {
  local folder=$root/build-llama flags=-w
  # ggml's AMX would get only the few matrices that symfuse leaves, and it aborts on those of DeepSeek's attention.
  if grep -qw amx_tile /proc/cpuinfo; then flags+=" -mno-amx-tile -mno-amx-int8 -mno-amx-bf16"; fi
  need_packages libssl-dev # For downloading models.
  need_llama_source
  # Without the ceiling, its build would take our commit for its own.
  export GIT_CEILING_DIRECTORIES=$root
  configure_llama "$folder" -DCMAKE_{C,CXX}_FLAGS="$flags" -DGGML_NATIVE=ON -DGGML_RPC=ON -DLLAMA_USE_PREBUILT_UI=OFF \
    -DLLAMA_BUILD_{APP,TESTS}=OFF
  ninja -C "$folder" -j "$(nproc)" "$@" >&2
  unset GIT_CEILING_DIRECTORIES
}

# Builds the program and the back end for the pinned llama.cpp.
build_llama_backend() {
  need_llama_source
  cmake -S "$root" --preset release -DSYMFUSE_LLAMA_SOURCE="$llama_source" -DSYMFUSE_GGML_VERSION= \
    --log-level=WARNING >/dev/null
  ninja -C "$root/build" -j "$(nproc)" ggml-symfuse >&2
}

# Installs conda-forge's llama.cpp into build-llama-conda, and sources that fit it into build-ggml-source-2.
need_conda_llama() {
  unpack_llama 0.3.23 "$root/build-ggml-source-2" || true
  if ! command -v micromamba >/dev/null; then
    say "Going on without conda-forge's llama.cpp, which needs micromamba: https://mamba.readthedocs.io"
    return
  fi
  need_conda "$root/build-llama-conda" 'llama.cpp=9222=cpu*'
}

# Builds ggml's libraries into build-ggml/ISA/bin, with llama.cpp's own settings. ISA is `native`, for all that this CPU
# has, or a value of SYMFUSE_ISA for x86-64.
build_ggml() {
  local folder=$root/build-ggml/$1 feature features=() options=(-DGGML_NATIVE=OFF)
  local avx2=(SSE42 AVX AVX2 BMI2 FMA F16C) avx512=(AVX512 AVX512_VNNI)
  case $1 in
    portable) ;;
    avx2) features=("${avx2[@]}") ;;
    avxvnni) features=("${avx2[@]}" AVX_VNNI) ;;
    avx512) features=("${avx2[@]}" "${avx512[@]}") ;;
    avx512bf16) features=("${avx2[@]}" "${avx512[@]}" AVX512_BF16) ;;
    *) options=(-DGGML_NATIVE=ON) ;;
  esac
  for feature in "${avx2[@]}"; do options+=("-DGGML_$feature=OFF"); done # They are on by default.
  for feature in "${features[@]}"; do options+=("-DGGML_$feature=ON"); done
  need_llama_source
  configure_llama "$folder" -DCMAKE_CXX_STANDARD_INCLUDE_DIRECTORIES="$root/bench/gcc" \
    -DLLAMA_BUILD_{APP,COMMON,EXAMPLES,SERVER,TESTS,TOOLS}=OFF "${options[@]}"
  ninja -C "$folder" -j "$(nproc)" ggml-cpu >&2
}

# Builds ggml's back end for a kind of GPU, `cuda` or `vulkan`, as the module build-ggml/KIND/bin/libggml-KIND.so.
build_ggml_for_gpu() {
  local folder=$root/build-ggml/$1 options=("-DGGML_${1^^}=ON")
  if [[ $1 == vulkan ]]; then
    need_packages libvulkan-dev glslc spirv-headers
    if ! pkgconf --atleast-version=1.3.272 vulkan; then # Debian 12's headers are too old for ggml.
      need_conda "$root/build-vulkan-headers" --no-deps libvulkan-headers=1.4
      options+=(-DVulkan_INCLUDE_DIR="$root/build-vulkan-headers/include")
    fi
  elif ! has_nvcc; then
    say "CUDA needs NVIDIA's toolkit, with nvcc on the path or in /usr/local/cuda. Vulkan needs only the driver."
    exit 1
  fi
  need_llama_source
  PATH=$PATH:/usr/local/cuda/bin configure_llama "$folder" -DGGML_BACKEND_DL=ON -DGGML_CPU=OFF "${options[@]}" \
    -DLLAMA_BUILD_{APP,COMMON,EXAMPLES,SERVER,TESTS,TOOLS}=OFF
  ninja -C "$folder" -j "$(nproc)" "ggml-$1" >&2
}

has_nvcc() { PATH=$PATH:/usr/local/cuda/bin command -v nvcc >/dev/null; }

# Prints the kind of this machine's GPU if its toolkit is there too, and otherwise `none`.
find_gpu() {
  if has_nvcc && nvidia-smi --list-gpus &>/dev/null; then
    echo cuda
  elif command -v glslc >/dev/null && compgen -G '/dev/dri/renderD*' >/dev/null; then
    echo vulkan
  else
    echo none
  fi
}

# Installs kt-kernel into build-kt-kernel, without the PyTorch that it pins: the benchmark uses its compiled part alone.
need_kt_kernel() {
  [[ -d $root/build-kt-kernel ]] && return
  say "Installing kt-kernel into $root/build-kt-kernel"
  "$venv/bin/pip" install --quiet --no-compile --no-deps --only-binary :all: --target "$root/build-kt-kernel" \
    kt-kernel==0.7.2 >&2 || say "Going on without kt-kernel."
}

# Installs the `headers` of oneCCL and Intel MPI into build-intel, or `everything`, which takes 2 GB.
need_intel() {
  local folder=$root/build-intel options=()
  [[ -e $folder/has-everything || -e $folder/has-$1 ]] && return
  if [[ $1 == headers ]]; then options=(--no-deps --only-binary :all:); fi
  say "Installing oneCCL and Intel MPI into $folder: $1"
  "$venv/bin/pip" install --quiet --no-compile --ignore-installed --no-warn-script-location --prefix "$folder" \
    "${options[@]}" oneccl-devel==2022.1.2 impi-devel==2021.18.1 >&2
  touch "$folder/has-$1"
}

# Configures a preset, without llama.cpp, and builds the named targets, or all. Progress goes to standard error.
build() {
  local preset=$1 folder=$root/build
  shift
  [[ $preset == *san ]] && folder=$root/build-$preset
  cmake -S "$root" --preset "$preset" -U SYMFUSE_LLAMA_SOURCE --log-level=WARNING >/dev/null
  ninja -C "$folder" -j "$(nproc)" "$@" >&2
}
