#!/usr/bin/env bash
# Installs what is missing, builds the program, and runs it: `symfuse moe`, or the subcommand given.
set -euo pipefail
# shellcheck source=scripts/setup.sh
source "$(dirname "$0")/setup.sh"

need_build_packages
build release symfuse_cli
case ${1-} in
  -h | --help | --version) ;;
  "" | -*) set -- moe "$@" ;;
esac
exec "$root/build/bin/symfuse" "$@"
