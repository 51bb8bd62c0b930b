# Sourced by the scripts that install dependencies into $FTUNE_CACHE, at the versions in scripts/pins.
source "$(dirname "${BASH_SOURCE[0]}")/environment.sh"
pins=$FTUNE_ROOT/scripts/pins
conda_forge=$FTUNE_ROOT/scripts/packaging/conda_forge.py
installer=$FTUNE_CACHE/installer/bin/python # A Python that has py-rattler.

# One installation at a time.
mkdir -p "$FTUNE_CACHE/installed"
exec {lock}>"$FTUNE_CACHE/installed/lock"
flock "$lock"

# expect_own FOLDER NAME...: a folder in the cache is changed only if a NAME was installed there.
expect_own() {
  local name
  for name in "${@:2}"; do [[ ! -e $FTUNE_CACHE/installed/$name.txt ]] || return 0; done
  [[ ! -e $FTUNE_CACHE/$1 ]] ||
    fail "$FTUNE_CACHE/$1 isn't ftune's. Set FTUNE_CACHE to a folder of its own"
}

# when_changed COMMAND NAME [FILE...]: runs `COMMAND NAME`, unless the pins in NAME.txt and the
# files are as they were the last time.
when_changed() {
  local command=$1 name=$2 inputs=("$pins/$2.txt" "${@:3}") stamp=$FTUNE_CACHE/installed/$2.txt
  cmp -s <(cat "${inputs[@]}") "$stamp" && return
  expect_own "$name" "$name"
  echo "Installing $name into $FTUNE_CACHE" >&2
  : >"$stamp" # Begun, and not finished.
  "$command" "$name"
  cat "${inputs[@]}" >"$stamp"
}

from_conda_forge() {
  rm -rf "${FTUNE_CACHE:?}/$1"
  RATTLER_CACHE_DIR=$FTUNE_CACHE/conda-forge \
    "$installer" "$conda_forge" "$pins/$1.txt" "$FTUNE_CACHE/$1" "${@:2}"
}

install_libraries() {
  without_dependencies() { from_conda_forge "$1" --no-deps; }
  when_changed without_dependencies libraries "$conda_forge"
}

# cuda_of FOLDER: the major release of CUDA that the PyTorch there is for.
cuda_of() { sed -nE "s/^cuda[^=]*= '([0-9]+)\..*/\1/p" "$1/version.py"; }

# install_nvcc MAJOR: NVIDIA's compiler for that release of CUDA, unless the PATH has it.
install_nvcc() {
  [[ $(nvcc_for "$1") != "$FTUNE_CACHE"/* ]] || when_changed from_conda_forge "cuda-$1"
}

as_root() {
  local sudo=()
  ((EUID == 0)) || sudo=(sudo -p $'\nftune is installing system packages. Password for %u: ')
  "${sudo[@]}" env DEBIAN_FRONTEND=noninteractive "$@"
}

from_apt() {
  command -v apt-get >/dev/null || fail "install your system's equivalents of: $*"
  echo "Installing $*" >&2
  { as_root apt-get update -qq && as_root apt-get install -qq --no-install-recommends "$@"; } \
    </dev/null >/dev/null || fail "as root, run: apt-get update && apt-get install $*"
}

# The compiler and the TLS libraries are the system's, so that they get its security updates.
install_compiler() {
  local missing=()
  has_header() { g++ -E -x c++ - <<<"#include <$1>" &>/dev/null; }
  command -v g++ >/dev/null || missing+=(g++)
  has_header curl/curl.h || missing+=(libcurl4-openssl-dev)
  has_header zlib.h || missing+=(zlib1g-dev)
  has_header openssl/evp.h || missing+=(libssl-dev)
  ((${#missing[@]} == 0)) || from_apt "${missing[@]}" ca-certificates
}
