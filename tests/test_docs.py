"""The manual and the monitoring examples, against the catalog."""

import os
import re
import subprocess
import sys

import pytest

from manual import follow
from support import MEMBERS, ROOT, TABLE, fails, needs

REFERENCE = (ROOT / "docs/reference.md").read_text()
GUIDES = ["replica", "fan-in", "masking", "two-way", "inbox"]
STORIES = ["README.md", "docs/tutorial.md", *(f"docs/guides/{name}.md" for name in GUIDES)]


def sql_blocks(page):
    return re.findall(r"```sql\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


@pytest.mark.parametrize("page", STORIES)
def test_a_page_runs_and_prints_what_it_shows(new_server, page):
    if "two-way" in page:
        needs(16, new_server().database("postgres"))
    follow(page, lambda: new_server(track_commit_timestamp="on" if "two-way" in page else "off"))


def test_every_link_leads_somewhere():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
        return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]

    for page in (ROOT / "README.md", *(ROOT / "docs").rglob("*.md")):
        for path, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists() and (not anchor or anchor in anchors(target)), (page, path, anchor)


def test_the_inbox_recipe_runs(new_server):
    db = new_server().new_database()
    attach, consume = sql_blocks("docs/inbox.md")
    db.run(
        "CREATE EXTENSION pg_inflow; CREATE ROLE app LOGIN; CREATE TABLE users (id int)",
        attach,
        "INSERT INTO users VALUES (1), (2)",
    )
    db.as_user("app").run(consume)
    assert db.rows("SELECT id, attempts FROM inflow.event_inbox") == [(2, 1)]


def test_the_runbooks_statements_run(own_link):
    link = own_link()
    link.name = "shop"
    link.both(TABLE)
    link.start()
    for block in sql_blocks("docs/runbook.md"):
        link.wait()
        link.target.run(*block.split(";\n"))
    assert link.target.rows("TABLE inflow.subscriptions") == []


def test_every_object_has_a_comment(db):
    uncommented = f"""SELECT o.identity FROM (SELECT classid, objid {MEMBERS}) AS m, pg_identify_object(classid, objid, 0) AS o
        WHERE o.type NOT IN ('type', 'sequence') AND coalesce(o.schema, 'inflow') = 'inflow' AND o.type <> 'schema'
            AND obj_description(objid, classid::regclass::text) IS NULL"""
    assert db.column(uncommented) == []


def test_the_reference_agrees_with_the_catalog(db):
    functions = db.column(
        """SELECT format('%s(%s) RETURNS %s', proname, pg_get_function_arguments(oid), pg_get_function_result(oid))
           FROM pg_proc WHERE pronamespace = 'inflow'::regnamespace AND obj_description(oid, 'pg_proc') !~ '^Internal'"""
    )
    documented = re.findall(r"```text\ninflow\.(.*?)```", REFERENCE, re.DOTALL)
    without_casts = [re.sub(r"::\w+(\[\])?", "", signature) for signature in functions]
    assert sorted("".join(it.split()) for it in documented) == sorted("".join(it.split()) for it in without_casts)

    relations = db.rows(
        """SELECT relname, ARRAY(SELECT attname || ' ' || format_type(atttypid, NULL) FROM pg_attribute
               WHERE attrelid = oid AND attnum > 0 AND attname !~ '_hash$|^hold$' ORDER BY attname)
           FROM pg_class WHERE relnamespace = 'inflow'::regnamespace AND obj_description(oid, 'pg_class') !~ '^Internal'"""
    )
    sections = REFERENCE.split("## Views and tables")[1].split("\n## ")[0].split("\n### ")[1:]
    columns = {it.split()[0]: re.findall(r"^\| `(\w+)` \| (.*?) \|", it, re.MULTILINE) for it in sections}
    columns["dead_events"] += columns["event_inbox"]
    assert {name: list(map(" ".join, sorted(rows))) for name, rows in columns.items()} == dict(relations)

    settings = db.rows("SELECT name, boot_val FROM pg_settings WHERE name ~ '^inflow'")
    documented = dict(re.findall(r"^\| `(inflow\.\w+)` \| `(.*?)`", REFERENCE, re.MULTILINE))
    assert sorted(documented) == sorted(name for name, _ in settings)
    assert all(
        db.value(f"SHOW {name}") == value for name, value in documented.items() if name != "inflow.max_retry_interval"
    )


def test_a_library_that_is_newer_than_the_installed_sql_says_so_and_harms_nothing(link):
    link.both(TABLE)
    link.start()
    version = "UPDATE pg_extension SET extversion = '{}' WHERE extname = 'pg_inflow'"
    installed = link.target.value("SELECT extversion FROM pg_extension WHERE extname = 'pg_inflow'")
    link.target.run(version.format("0.0.1"), "SELECT pg_terminate_backend(pid, 10000) FROM inflow.subscriptions")
    link.source.run("INSERT INTO t VALUES (1)")
    with fails("55000", "ALTER EXTENSION pg_inflow UPDATE"):
        link.call("refresh_subscription")
    assert link.target.rows("TABLE t") == []
    link.target.run(version.format(installed))
    link.assert_same("t")


def test_the_demo_tells_its_story():
    demo = subprocess.run(
        [sys.executable, ROOT / "examples/demo.py"],
        capture_output=True,
        text=True,
        env=os.environ | {"PYTHONPATH": str(ROOT / "tests")},
    )
    assert demo.returncode == 0 and "5 DELETE groups_users" in demo.stdout, demo.stdout + demo.stderr
    assert re.search(r"42 \| edsger \| on", demo.stdout), demo.stdout
