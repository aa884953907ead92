"""The checks that guard the other tests and the source can themselves fail."""

import subprocess
import sys

import pytest

from harness import Corruption, Server, check_database, check_server
from support import ROOT, TABLE

READY = "UPDATE pg_index SET indisready = {} WHERE indrelid = 't'::regclass"
ROW_WITHOUT_ENTRY = (TABLE, READY.format(False), "INSERT INTO t VALUES (1)", READY.format(True))


def test_amcheck_finds_a_row_that_its_index_lacks_behind_a_prepared_lock(db):
    db.run(*ROW_WITHOUT_ENTRY, "BEGIN; LOCK t; PREPARE TRANSACTION 'locks t'")
    with pytest.raises(Corruption, match="t_pkey"):
        check_database(db)
    db.run("REINDEX TABLE t")


def test_amcheck_finds_a_row_that_is_older_than_its_table_allows(db):
    db.run(
        TABLE,
        "INSERT INTO t VALUES (1)",
        "UPDATE pg_class SET relfrozenxid = xid(pg_current_xact_id()) WHERE relname = 't'",
    )
    with pytest.raises(Corruption, match="t, block 0, item 1"):
        check_database(db)
    db.run("DROP TABLE t")


def test_amcheck_reaches_a_standby_that_was_left_stopped():
    with Server() as primary:
        primary.new_database().run(*ROW_WITHOUT_ENTRY)
        with Server(primary=primary) as standby:
            standby.stop()
            with pytest.raises(Corruption, match="t_pkey"):
                check_server(standby)


@pytest.mark.parametrize(
    "file, source, complaint",
    [
        ("low/mod.rs", 'use crate::{base::{high, x}}; // crate::high\nconst A: &str = "crate::high";', ""),
        ("low/mod.rs", "mod tests { use super::high; }", ""),
        ("pg_tests/mod.rs", "use crate::high;", ""),
        ("low/mod.rs", "\nuse crate::high::Thing;", "src/low/mod.rs:2: `low` imports `high`"),
        ("low/a.rs", "use crate::{\n    base::{a, b},\n    high::c,\n};", "src/low/a.rs:3: `low` imports `high`"),
        ("low/a.rs", 'fn f() { g(\'"\'); $crate::high::f("") }', "`low` imports `high`"),
        ("low/a.rs", "use super::super::high;", "`low` imports `high`"),
        ("low/a.rs", "use crate::Thing;", "`low` imports `high`"),
        ("base.rs", "use crate::low;", "`base` imports `low`"),
        ("other.rs", "", "lacks `other`"),
    ],
)
def test_the_import_check_follows_the_table_of_layers(tmp_path, file, source, complaint):
    page = (
        "# A\n## Layers\n| Module | Job |\n|---|---|\n| `base`, `low` | not `other` |\n| `high` | |\n## B\n| `x` | |\n"
    )
    sources = {
        "lib.rs": "pub use high::Thing;",
        "base.rs": "",
        "low/mod.rs": "",
        "high.rs": "use crate::low;",
        file: source,
    }
    for name, text in {"docs/architecture.md": page, **{f"src/{name}": text for name, text in sources.items()}}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    done = subprocess.run([sys.executable, ROOT / "scripts/check-imports.py", tmp_path], capture_output=True, text=True)
    assert done.returncode == bool(complaint) and complaint in done.stderr, done.stderr
