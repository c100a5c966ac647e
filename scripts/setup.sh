# Set-up that the other scripts share. Source it from bash; it defines functions and does nothing else.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=$root/.venv

say() { printf '==> %s\n' "$*" >&2; }

fail() {
    printf 'error: %s\n' "$*" >&2
    exit 1
}

# apt_install REASON PACKAGE...
apt_install() {
    local reason=$1 as_root=()
    shift
    command -v apt-get >/dev/null || fail "$reason. Install your system's equivalent of $*, then run this again."
    if ((EUID != 0)); then
        command -v sudo >/dev/null || fail "$reason. As root, run: apt-get install $*"
        as_root=(sudo)
    fi
    say "$reason. Installing $* with ${as_root[*]:+sudo }apt-get."
    "${as_root[@]}" apt-get update -qq >&2 || say "Some package lists could not be refreshed; trying all the same."
    "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "$@" >/dev/null
}

# The kserve client, which some tests use, does not support Python 3.14, so an older one is preferred.
find_python() {
    local python newest
    for newest in 13 14; do
        for python in python3 python3.13 python3.12 python3.11 python3.14; do
            if "$python" -c "import sys; sys.exit(not 11 <= sys.version_info.minor <= $newest)" 2>/dev/null; then
                echo "$python"
                return
            fi
        done
    done
    fail "The locked packages need Python 3.11 to 3.14. On Ubuntu 22.04, run: sudo apt-get install python3.11"
}

# install_packages [UV_SYNC_FLAG...]: create .venv, and give it the locked versions. Other packages in it stay.
install_packages() {
    local python
    # The service is many processes, and without bytecode each would compile every library again.
    unset PYTHONDONTWRITEBYTECODE
    if ! "$venv/bin/uv" --version >/dev/null 2>&1; then
        python=$(find_python)
        "$python" -c "import ensurepip" 2>/dev/null || apt_install "Python cannot make environments" "$python-venv"
        say "Creating the virtual environment .venv"
        "$python" -m venv "$venv"
        "$venv/bin/python" -m pip install --quiet --disable-pip-version-check uv
    fi
    say "Installing Python packages"
    UV_PROJECT_ENVIRONMENT=$venv VIRTUAL_ENV='' "$venv/bin/uv" sync --quiet --inexact --project "$root" \
        --python "$venv/bin/python" "$@"
}

# ensure_device SPEC: install PoCL unless such a device passes a test kernel.
ensure_device() {
    local probe=("$venv/bin/python" -c "import sys, gpu_runtime; gpu_runtime.open_device(sys.argv[1])" "$1")
    "${probe[@]}" 2>/dev/null && return
    apt_install "No suitable OpenCL device works, and PoCL provides one on the CPU" pocl-opencl-icd
    "${probe[@]}" 2>/dev/null && return
    "$venv/bin/fuseline" devices >&2
    fail "PoCL is installed, but its device does not work."
}
