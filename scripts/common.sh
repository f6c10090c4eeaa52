# shellcheck shell=bash
# What the scripts share. Sourcing it moves to the project's root.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

# shellcheck disable=SC2034 # the scripts use it
BUILD_PACKAGES=(build-essential cmake pkg-config libmicrohttpd-dev libcjson-dev
                libcurl4-openssl-dev libopenblas-dev libxxhash-dev libarchive-dev zlib1g-dev
                libbsd-dev)

say() { printf '\n== %s\n' "$*"; }

# Installs those of the Debian packages that are missing, and says which.
need_packages() {
  if ! command -v dpkg-query >/dev/null; then
    say "This is not Debian or Ubuntu; assuming that you have the equivalents of: $*"
    return
  fi
  local package missing=() as_root=()
  for package in "$@"; do
    [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed* ]] ||
      missing+=("$package")
  done
  ((${#missing[@]})) || return 0

  say "Installing with apt-get: ${missing[*]}"
  ((EUID == 0)) || as_root=(sudo)
  "${as_root[@]}" apt-get update -qq
  "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
    apt-get install -y -qq --no-install-recommends "${missing[@]}" >/dev/null
}

# Unpacks Debian packages, with whatever they need that is missing, into build/tools. To install a
# server would be to start it. apt's lists are kept there too, so this needs no root.
need_unpacked() {
  local tools=$PWD/build/tools package missing=()
  command -v apt-get >/dev/null || return 0
  for package in "$@"; do
    [[ -d $tools/usr/share/doc/$package ]] || command -v "$package" >/dev/null ||
      missing+=("$package")
  done
  ((${#missing[@]})) || return 0

  say "Unpacking into build/tools with apt-get: ${missing[*]}"
  mkdir -p "$tools"/apt/{lists,archives}/partial
  local apt=(apt-get -qq -o Dir::State::lists="$tools/apt/lists" -o Dir::Cache="$tools/apt"
             -o Debug::NoLocking=true -o APT::Sandbox::User="$(id -un)")
  "${apt[@]}" update
  "${apt[@]}" install --download-only --no-install-recommends "${missing[@]}" >/dev/null
  for package in "$tools"/apt/archives/*.deb; do dpkg-deb --extract "$package" "$tools"; done
  rm -r "$tools/apt"
}

# install_from_conda_forge FOLDER PACKAGE...
install_from_conda_forge() {
  local folder=$PWD/$1
  if ! command -v micromamba >/dev/null; then
    echo "micromamba is needed to fetch ${*:2}; see docs/internals/testing.md" >&2
    exit 1
  fi
  say "Installing into $1 with micromamba: ${*:2}"
  rm -rf "$folder" # An interrupted run may have left a part.
  # micromamba keeps its downloads and a list of environments in the home folder.
  HOME=$folder.home micromamba create --yes --prefix "$folder" --no-pyc --override-channels \
    --channel conda-forge "${@:2}" >/dev/null
  rm -r "$folder.home"
}

# Prints the path of the nvcc that the configured build/ uses, or nothing.
nvcc_of_build() { sed -n 's|^CMAKE_CUDA_COMPILER:[A-Z]*=/|/|p' build/CMakeCache.txt; }

# Modules are compiled at their first import and kept. Otherwise every script that a test starts
# would spend most of its time compiling torch.
unset PYTHONDONTWRITEBYTECODE
export PYTHONPYCACHEPREFIX=$PWD/build/pycache PYTHONNOUSERSITE=1
PATH=$PWD/build/venv/bin:$PATH

# Makes build/venv, unless it exists. build/ must have been configured.
#
# PyPI's torch brings gigabytes of CUDA libraries, so where those are of no use the venv inherits
# conda-forge's CPU torch. That environment stays off the PATH, where its programs and libraries
# would hide the system's.
need_venv() {
  [[ ! -x build/venv/bin/pip ]] || return 0
  if [[ $(nvcc_of_build) ]] && nvidia-smi --list-gpus &>/dev/null; then
    need_packages python3-venv
    python3 -m venv build/venv
  else
    install_from_conda_forge build/cpu-torch python=3.11 'pytorch=2.13=cpu_*'
    build/cpu-torch/bin/python -m venv --system-site-packages build/venv
  fi
}

# Installs the packages in these requirements files into build/venv.
need_python() {
  need_venv
  say "Installing into build/venv with pip, unless already there:" "$(grep -hv '^#' "$@" | xargs)"
  build/venv/bin/pip install --quiet --disable-pip-version-check --no-compile "${@/#/--requirement=}"
}

# configure FOLDER [CMAKE OPTION]...
configure() {
  local folder=$1
  shift
  say "Configuring $folder"
  # shellcheck disable=SC2086 # the variable holds several options
  cmake -S . -B "$folder" --no-warn-unused-cli ${NUMD_CMAKE_OPTIONS:-} "$@" |
    { grep -E 'numd:' || true; }
}

# compile FOLDER [TARGET]...
compile() {
  local folder=$1
  shift
  say "Building $folder"
  cmake --build "$folder" --parallel "$(nproc)" ${1:+--target "$@"} |
    { grep -E 'Built target|Linking|error|Error|FAILED' || true; }
}
