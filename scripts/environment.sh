# Sourced by the other scripts: where the checkout and the installed dependencies are.
FTUNE_ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
export FTUNE_ROOT
export FTUNE_CACHE=${FTUNE_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/ftune}
export PATH=$FTUNE_CACHE/venv/bin:$FTUNE_CACHE/build-tools/bin:$PATH

# Paths are hashed relative to the checkout, so that every clone shares one compiler cache.
export CCACHE_DIR=$FTUNE_CACHE/ccache
export CCACHE_BASEDIR=$FTUNE_ROOT
export CCACHE_NOHASHDIR=1
export CCACHE_SLOPPINESS=pch_defines,time_macros,include_file_mtime,include_file_ctime

pinned_cuda=13 # That of the PyTorch in scripts/pins/python-build.txt.

# Prints CUDAARCHS, or else the architectures of the cards that are here, from Turing on. Code for
# 10.0 or 12.0 runs on the rest of its family, which an nvcc may not know yet.
gpu_architectures() {
  [[ -z ${CUDAARCHS:-} ]] || { echo "$CUDAARCHS" && return; }
  { nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null || true; } |
    awk -F. '/^[0-9]+\.[0-9]$/ && $1 * 10 + $2 >= 75 { print $1 ($1 < 10 ? $2 : 0) "-real" }' |
    sort -nu | paste -sd ';'
}

# A machine with an nvcc and no card builds for other machines.
wants_cuda() {
  [[ ${FTUNE_CUDA:-} != OFF ]] && [[ -n $(gpu_architectures) || -n $(command -v "${CUDACXX:-nvcc}") ]]
}

# nvcc_for MAJOR: the PATH's nvcc if it is of that release of CUDA, and else scripts/setup's.
nvcc_for() {
  local nvcc=${CUDACXX:-nvcc} version
  version=$("$nvcc" --version 2>/dev/null) || true
  if [[ $version == *"release $1."* && $version != *"release 12."[0-7],* ]]; then
    command -v "$nvcc"
  else
    echo "$FTUNE_CACHE/cuda-$1/bin/nvcc"
  fi
}

# cuda_settings MAJOR: prints CMake's settings for CUDA, one NAME=VALUE to a line.
cuda_settings() {
  wants_cuda || { echo FTUNE_CUDA=OFF && return; }
  echo "CMAKE_CUDA_COMPILER=$(nvcc_for "$1")"
  gpu_architectures | sed -n 's/^./CMAKE_CUDA_ARCHITECTURES=&/p'
}

# configure FOLDER [SETTING...]: makes a build folder that uses the installed dependencies.
configure() {
  local cuda
  mapfile -t cuda < <(cuda_settings "$pinned_cuda")
  cmake -S "$FTUNE_ROOT" -B "$1" -G Ninja \
    -DCMAKE_PREFIX_PATH="$FTUNE_CACHE/libraries" \
    -DFTUNE_PYTHON="$FTUNE_CACHE/venv/bin/python" \
    -DCMAKE_CXX_COMPILER_LAUNCHER=ccache -DCMAKE_CUDA_COMPILER_LAUNCHER=ccache \
    -DCMAKE_LINKER_TYPE=MOLD "${cuda[@]/#/-D}" "${@:2}"
}

fail() {
  echo "error: $*" >&2
  exit 1
}
