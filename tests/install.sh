# Installs, from the system's packages, each `program:package` whose program is missing.
install_missing() {
    local missing=() pair sudo=()
    for pair in "$@"; do
        is_installed "${pair%:*}" || missing+=("${pair#*:}")
    done
    ((${#missing[@]})) || return 0
    if ! command -v apt-get >/dev/null; then
        echo "Please install these, and run this again: ${missing[*]}" >&2
        return 1
    fi
    echo "Installing with apt-get: ${missing[*]}"
    ((EUID == 0)) || sudo=(sudo)
    "${sudo[@]}" apt-get update -q
    "${sudo[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -qy "${missing[@]}"
}

is_installed() {
    # `pg_config` also comes with the client alone.
    [[ $1 != pg_config ]] || [[ -x $(pg_config --bindir 2>/dev/null)/initdb ]] || return 1
    PATH=$PATH:/usr/sbin command -v "$1" >/dev/null
}
