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

# Sets PYTHON to the system's interpreter, or RHEL 9's newer one.
need_python() {
    need_packages "python3 python3-venv" python3
    if [ -z "${PYTHON:-}" ]; then
        PYTHON=/usr/bin/python3
        if ! $PYTHON -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
            need_packages "python3.11 python3.11-venv" python3.12
            PYTHON=$(ls /usr/bin/python3.1[1-5] | tail -n 1)
        fi
    fi
    if [ ! -x .tools/bin/uv ]; then
        "$PYTHON" -m venv .tools
        .tools/bin/pip install --quiet uv
    fi
}

# need_environment [OPTIONS OF UV SYNC]: .venv, at the locked versions.
need_environment() {
    need_python
    .tools/bin/uv sync --quiet --frozen --compile-bytecode --python "$PYTHON" "$@"
}
