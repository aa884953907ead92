# shellcheck shell=bash
# Sourced by the other scripts: what they need to know about the PostgreSQL that PG_CONFIG names.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
# Outside the checkout, because the system user that runs a server may be unable to read it.
scratch=${INFLOW_SCRATCH:-/var/tmp/pg_inflow-$(id -u)}
export PATH="$scratch/venv/bin:${CARGO_HOME:-$HOME/.cargo}/bin:$PATH"
export PGRX_HOME="$scratch/pgrx"
export CARGO_TARGET_DIR=${CARGO_TARGET_DIR:-$root/target}
# An extension that depends on the crate builds it without its module symbols, under the same file name.
export DEPENDENTS_TARGET_DIR=$CARGO_TARGET_DIR/dependents

mkdir -p "$scratch"
if [ ! -O "$scratch" ] || [ -L "$scratch" ]; then
    echo "$scratch belongs to someone else; set INFLOW_SCRATCH to another directory" >&2
    exit 1
fi
mkdir -p "$scratch/include" "$PGRX_HOME"
chmod 755 "$scratch"
# pgrx builds its bindings again on every run while this file is missing.
[ -e "$PGRX_HOME/config.toml" ] || echo '[configs]' >"$PGRX_HOME/config.toml"

# Some builds of PostgreSQL 18 include xlocale.h, which glibc has dropped.
if [ ! -e /usr/include/xlocale.h ]; then
    [ -e "$scratch/include/xlocale.h" ] || echo '#include <locale.h>' >"$scratch/include/xlocale.h"
    export CPATH="$scratch/include"
fi

as_root() {
    if [ "$(id -u)" = 0 ]; then "$@"; else sudo "$@"; fi
}

# Sets pg_config, major and features. The default is Debian's newest server, else the one on PATH.
find_postgres() {
    pg_config=${PG_CONFIG:-$(find /usr/lib/postgresql/*/bin/pg_config 2>/dev/null | sort -V | tail -n 1)}
    pg_config=$(command -v "${pg_config:-pg_config}")
    major=$("$pg_config" --version | sed -E 's/^PostgreSQL ([0-9]+).*/\1/')
    # shellcheck disable=SC2034
    features=(--no-default-features --features "pg$major extension")
    export PGRX_PG_CONFIG_PATH=$pg_config
}

# Makes a private view of the installation, so that tests never touch the real one. PostgreSQL finds its files
# relative to its programs: those are copied, and the rest is linked. A build that cannot be moved, as
# conda-forge's cannot, is used where it is. Sets stage and staged_pg_config.
stage_postgres() {
    stage=$scratch/$1-$major-$(echo "$pg_config" | cksum | cut -d' ' -f1)
    local bindir directory
    bindir=$("$pg_config" --bindir)
    staged_pg_config=$stage$bindir/pg_config
    [ "$staged_pg_config" -nt "$bindir/postgres" ] && return
    rm -rf "$stage"
    for directory in bindir libdir pkglibdir sharedir includedir pkgincludedir; do
        directory=$("$pg_config" "--$directory")
        mkdir -p "$stage$directory"
        case $directory in /usr/lib/*-linux-*) continue ;; esac
        cp -Rsn "$directory/." "$stage$directory" 2>/dev/null || true
    done
    find "$stage" \( -name 'pg_inflow[.-]*' -o -name 'json_feed[.-]*' -o -name 'row_history[.-]*' \
        -o -name 'writer_bench[.-]*' \) -type l -delete
    cp --remove-destination "$bindir"/{postgres,initdb,pg_ctl,pg_upgrade,pg_config} "$stage$bindir"
    chmod -R a+rX "$stage"
}

use_staged_postgres() {
    stage_postgres "$1"
    export PG_CONFIG=$staged_pg_config PGRX_PG_CONFIG_PATH=$staged_pg_config
}
