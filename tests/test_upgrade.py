"""ALTER EXTENSION UPDATE from each saved release."""

import difflib
import re
import uuid
from pathlib import Path

import pytest

from support import MEMBERS, ROOT, TABLE, fails, new_role

UPDATE = "ALTER EXTENSION pg_inflow UPDATE"
FUNCTIONS = "FROM pg_proc WHERE pronamespace = 'inflow'::regnamespace"


@pytest.fixture(params=sorted((ROOT / "tests/releases").glob("*.sql")), ids=lambda file: file.stem)
def released(request, new_link):
    """A link whose subscriber has the objects and the version of a release."""
    release, link = request.param, new_link()
    scripts = Path(link.target.value("SELECT setting FROM pg_config WHERE name = 'SHAREDIR'")) / "extension"
    # Tests that run at once share this directory.
    version = f"saved_{uuid.uuid4().hex}"
    saved = scripts / f"pg_inflow--{version}.sql"
    saved.write_text(release.read_text())
    try:
        link.target.run("DROP EXTENSION pg_inflow", f"CREATE EXTENSION pg_inflow VERSION '{version}'")
    finally:
        saved.unlink()
    link.target.run(f"UPDATE pg_extension SET extversion = '{release.stem}' WHERE extname = 'pg_inflow'")
    return link


def executable_by(database, role):
    """Names alone, because an update may give a function more arguments."""
    return set(database.column(f"SELECT proname {FUNCTIONS} AND has_function_privilege(%s, oid, 'EXECUTE')", [role]))


def catalog(database):
    dump = database.server.program("pg_dump", "--schema-only", "--binary-upgrade", database.conninfo)
    ours = "".join(entry for entry in dump.split("-- Name: ") if "; Schema: inflow;" in entry.split("\n")[0])
    lines = [
        line
        for line in ours.splitlines()
        if not re.search(r"^$|binary_upgrade|^--|restrict|relfrozenxid|^WHERE oid", line)
    ]
    return lines + database.column(
        f"SELECT pg_describe_object(classid, objid, 0) {MEMBERS} AND pg_describe_object(classid, objid, 0) !~ 'tests' ORDER BY 1"
    )


def test_an_upgraded_catalog_equals_a_fresh_one(db, released):
    released.target.run(UPDATE)
    fresh, upgraded = catalog(db), catalog(released.target)
    differences = "\n".join(difflib.unified_diff(fresh, upgraded, "fresh", "upgraded", lineterm=""))
    assert not differences, differences
    assert len(fresh) > 500


def test_grants_and_revocations_outlive_the_update(db, released):
    old = released.target
    operator, deputy, nobody = (new_role(old) for _ in range(3))
    old.run(
        f"GRANT EXECUTE ON ALL FUNCTIONS IN SCHEMA inflow TO {operator} WITH GRANT OPTION",
        "REVOKE EXECUTE ON FUNCTION inflow.origin_find FROM PUBLIC",
        "REVOKE SELECT ON inflow.conflicts FROM PUBLIC",
    )
    old.as_user(operator).run(f"GRANT EXECUTE ON ALL FUNCTIONS IN SCHEMA inflow TO {deputy}")
    granted = set(old.column(f"SELECT proname {FUNCTIONS}"))
    old.run(UPDATE)

    kept = granted & set(db.column(f"SELECT proname {FUNCTIONS}"))
    internal = set(db.column(f"SELECT proname {FUNCTIONS} AND obj_description(oid, 'pg_proc') ~ '^Internal'"))
    assert len(kept) > 30
    lost = (
        f"SELECT oid::regprocedure::text {FUNCTIONS} AND proname = ANY (%s) AND NOT has_function_privilege(%s, oid, %s)"
    )
    assert old.column(lost, [list(kept - internal), operator, "EXECUTE WITH GRANT OPTION"]) == []
    assert old.column(lost, [list(kept), deputy, "EXECUTE"]) == []
    assert executable_by(old, "public") == executable_by(db, "public") - {"origin_find"}

    origin = old.as_user(deputy).value("SELECT inflow.origin_create(%s)", [old.name])
    assert old.as_user(deputy).value("SELECT inflow.origin_find(%s)", [old.name]) == origin
    old.as_user(deputy).value("SELECT inflow.origin_drop(%s)", [old.name])
    for refused in ("SELECT inflow.origin_find('x')", "TABLE inflow.conflicts", "SELECT inflow.resync_table('x', 0)"):
        with fails("42501", "permission denied"):
            old.as_user(nobody).run(refused)


def test_views_over_our_views_outlive_the_update(released):
    old, reader = released.target, new_role(released.target, "LOGIN IN ROLE pg_monitor")
    views = old.column("SELECT viewname FROM pg_views WHERE schemaname = 'inflow'")
    assert "subscriptions" in views
    columns = {}
    for view in views:
        old.run(
            f"CREATE VIEW my_{view} AS TABLE inflow.{view}", f"GRANT SELECT ON my_{view}, inflow.{view} TO {reader}"
        )
        columns[view] = old.value(
            f"SELECT string_agg(quote_ident(attname), ', ' ORDER BY attnum) FROM pg_attribute WHERE attrelid = 'my_{view}'::regclass"
        )
    old.run(UPDATE)

    released.both(TABLE)
    released.start()
    released.source.run("INSERT INTO t VALUES (1)")
    released.assert_same("t")
    released.call("disable_subscription")
    for view in views:
        # One statement reads both, so that they show the same moment.
        mine, ours = old.as_user(reader).rows(
            f"SELECT ARRAY(SELECT v::text FROM my_{view} AS v), ARRAY(SELECT ROW({columns[view]})::text FROM inflow.{view})"
        )[0]
        assert mine == ours
    assert old.as_user(reader).rows("SELECT name, state FROM my_subscriptions") == [(released.name, "disabled")]
    assert old.as_user(reader).rows("SELECT relation::text, state FROM my_tables") == [("t", "ready")]
