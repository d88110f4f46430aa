#!/usr/bin/env bash
# Installs what is missing, builds a llama.cpp program and the back end for this CPU, and runs the one on the other.
set -euo pipefail
# shellcheck source=scripts/setup.sh
source "$(dirname "$0")/setup.sh"

usage() {
  cat <<'USAGE'
usage: scripts/llama.sh [--gpu KIND] [--pes N] PROGRAM [ARGUMENT...]

  scripts/llama.sh llama-server -m model.gguf
  scripts/llama.sh --pes 2 llama-bench -m model.gguf
  scripts/llama.sh --gpu cuda llama-server -m model.gguf --cpu-moe

PROGRAM is one of llama.cpp's, and gets the arguments as they are. The first run builds it, which takes some minutes.
--gpu builds and loads llama.cpp's back end for a GPU: cuda, vulkan or none. The default, auto, does so if it finds a GPU
and its toolkit, unless GGML_BACKEND_PATH names another back end.
The other flags before it are those of `symfuse llama`: --pes, and for several hosts --rendezvous, --local-pes and
--first-pe. A host that runs only workers names no program. docs/llama.md has the rest.
USAGE
}

flags=()
gpu=auto
while (($#)) && [[ $1 == -* ]]; do
  case $1 in
    -h | --help) usage && exit ;;
    --) shift && break ;;
    --gpu=*) gpu=${1#*=} && shift ;;
    --*=*) flags+=("$1") && shift ;;
    --gpu | -n | --pes | --rendezvous | --local-pes | --first-pe)
      (($# > 1)) || { say "$1 needs a value" && exit 2; }
      if [[ $1 == --gpu ]]; then gpu=$2; else flags+=("$1" "$2"); fi
      shift 2
      ;;
    *) say "unknown flag: $1" && usage >&2 && exit 2 ;;
  esac
done
[[ $gpu =~ ^(auto|cuda|vulkan|none)$ ]] || { say "--gpu is '$gpu', expected auto, cuda, vulkan or none" && exit 2; }

if (($# == 0)); then
  [[ " ${flags[*]}" == *\ --first-pe* ]] || { usage >&2 && exit 2; }
  need_build_packages
  build_llama ggml-cpu
  build_llama_backend
  exec "$root/build/bin/symfuse" llama "${flags[@]}" --ggml "$root/build-llama/bin/libggml-cpu.so"
fi
[[ $1 =~ ^llama-[a-z-]+$ ]] || { say "$1 is not a program of llama.cpp, such as llama-server" && exit 2; }
need_build_packages
if [[ $gpu == auto && -z ${GGML_BACKEND_PATH-} ]]; then gpu=$(find_gpu); fi
if [[ $gpu == cuda || $gpu == vulkan ]]; then
  build_ggml_for_gpu "$gpu"
  export GGML_BACKEND_PATH=$root/build-ggml/$gpu/bin/libggml-$gpu.so
fi
build_llama "$1"
build_llama_backend
exec "$root/build/bin/symfuse" llama "${flags[@]}" -- "$root/build-llama/bin/$1" "${@:2}"
