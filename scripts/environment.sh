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

# configure FOLDER [SETTING...]: makes a build folder that uses the installed dependencies.
configure() {
  cmake -S "$FTUNE_ROOT" -B "$1" -G Ninja \
    -DCMAKE_PREFIX_PATH="$FTUNE_CACHE/libraries" \
    -DFTUNE_PYTHON="$FTUNE_CACHE/venv/bin/python" \
    -DCMAKE_CXX_COMPILER_LAUNCHER=ccache -DCMAKE_CUDA_COMPILER_LAUNCHER=ccache \
    -DCMAKE_LINKER_TYPE=MOLD "${@:2}"
}

fail() {
  echo "error: $*" >&2
  exit 1
}
