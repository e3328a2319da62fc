# Shared by the scripts beside it: install what is missing, and make the project's environment.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
PATH=$PATH:/usr/sbin:/sbin

as_root() {
    if [ "$(id -u)" = 0 ]; then "$@"; else sudo --preserve-env env "PATH=$PATH" "$@"; fi
}

# need_packages "DEBIAN NAMES" "FEDORA NAMES"
need_packages() {
    local name missing=()
    if command -v apt-get >/dev/null; then
        for name in $1; do
            dpkg-query -W -f '${Status}' "$name" 2>/dev/null | grep -q 'ok installed' || missing+=("$name")
        done
        [ ${#missing[@]} = 0 ] && return
        echo "Installing ${missing[*]}" >&2
        as_root apt-get update -qq
        as_root env DEBIAN_FRONTEND=noninteractive \
            apt-get install -y -qq --no-install-recommends "${missing[@]}" >/dev/null
    elif command -v dnf >/dev/null; then
        for name in $2; do rpm -q --whatprovides "$name" >/dev/null || missing+=("$name"); done
        # Not strict: RHEL lacks a few that only some tests use, and those tests say so.
        [ ${#missing[@]} = 0 ] || as_root dnf install -y -q --setopt=strict=0 "${missing[@]}"
    else
        echo "Found neither apt-get nor dnf; these packages are needed: $1" >&2
    fi
}

# Sets PYTHON to a Python 3.15: the machine's, or else one that uv fetches into .tools.
need_python() {
    need_packages "gcc libc6-dev libcap-dev" "gcc libcap-devel" # python-prctl is compiled
    if [ ! -x .tools/bin/uv ]; then
        need_packages "python3 python3-venv" python3
        python3 -m venv .tools
        .tools/bin/pip install --quiet uv
    fi
    export UV_PYTHON_INSTALL_DIR=$PWD/.tools/python
    .tools/bin/uv python find --system >/dev/null 2>&1 || .tools/bin/uv python install --no-bin
    PYTHON=$("${PYTHON:-$(.tools/bin/uv python find --system)}" -c \
        'import os, sys; print(os.path.realpath(sys.executable))')
}

# need_environment [OPTIONS OF UV SYNC]: .venv, at the locked versions.
need_environment() {
    need_python
    .tools/bin/uv sync --quiet --frozen --compile-bytecode --python "$PYTHON" "$@"
}
