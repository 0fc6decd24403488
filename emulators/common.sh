# Sourced by the two set-up scripts, which run from the top of a clone on x86-64 Debian.
set -euo pipefail

PYTHON=${PYTHON:-python3}
mkdir -p "${1:?name the folder to set up}"
home=$(cd "$1" && pwd)

if ! command -v micromamba >/dev/null; then
    echo "This needs micromamba, to fetch a Python for another platform from conda-forge. Put it on the PATH." >&2
    exit 1
fi

debian_packages() {
    dpkg -s "$@" >/dev/null 2>&1 && return
    local as_root=()
    [[ $EUID == 0 ]] || as_root=(sudo)
    "${as_root[@]}" apt-get update -qq
    # The recommended packages would register the emulator with the kernel, for the whole machine.
    "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "$@" >/dev/null
}

# foreign_python PLATFORM
foreign_python() {
    rm -rf "$home/py"
    micromamba create --yes --quiet --prefix "$home/py" --platform "$1" --channel conda-forge python=3.11
}

# foreign_wheels TARGET PIP-ARGUMENTS...
foreign_wheels() {
    "$PYTHON" -m pip install --quiet --no-compile --only-binary :all: --python-version 3.11 \
        --constraint constraints.txt --target "$@"
}
