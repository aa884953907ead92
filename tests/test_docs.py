"""The manual and the monitoring examples, against the catalog."""

import os
import re
import subprocess
import sys

import yaml

from support import MEMBERS, ROOT, TABLE, fails, new_role

REFERENCE = (ROOT / "docs/reference.md").read_text()


def sql_blocks(page):
    return re.findall(r"```sql\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def test_the_readmes_sql_runs(new_server):
    source, target = new_server().new_database(), new_server().new_database()
    publish, subscribe, consume = sql_blocks("README.md")
    source.run("CREATE TABLE users (id int PRIMARY KEY)", "INSERT INTO users VALUES (1)", publish)
    target.run(*subscribe.replace("host=db1 dbname=shop user=replicator", source.conninfo).split(";"))
    source.run("INSERT INTO users VALUES (2)")
    target.until("SELECT count(*) = 2 FROM users")
    assert target.column(consume) == [{"id": 2}]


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


def test_the_runbooks_queries_and_the_exporters_run(link):
    link.both(TABLE)
    link.start()
    monitor = link.target.as_user(new_role(link.target, "LOGIN IN ROLE pg_monitor"))
    assert len(monitor.rows(sql_blocks("docs/operations.md")[0])) == 1
    monitor.run(*re.findall(r"\| `((?:SELECT|SHOW) .*?)` \|", (ROOT / "docs/operations.md").read_text()))
    metrics = set()
    for prefix, entry in yaml.safe_load((ROOT / "examples/monitoring/queries.yaml").read_text()).items():
        with monitor.connect() as session:
            cursor = session.execute(entry["query"])
            names = [name for metric in entry["metrics"] for name in metric]
            assert [column.name for column in cursor.description] == names and None not in cursor.fetchone()
        metrics |= {f"{prefix}_{name}" for name in names}
    rules = yaml.safe_load((ROOT / "examples/monitoring/alerts.yaml").read_text())["groups"][0]["rules"]
    assert {rule["expr"].split()[0] for rule in rules} <= metrics


def test_every_object_has_a_comment(db):
    uncommented = f"""SELECT o.identity FROM (SELECT classid, objid {MEMBERS}) AS m, pg_identify_object(classid, objid, 0) AS o
        WHERE o.type NOT IN ('type', 'sequence') AND coalesce(o.schema, 'inflow') = 'inflow' AND o.type <> 'schema'
            AND obj_description(objid, classid::regclass::text) IS NULL"""
    assert db.column(uncommented) == []


def test_the_reference_agrees_with_the_catalog(db):
    functions = db.column(
        """SELECT format('%s(%s)', proname, array_to_string(proargnames[:pronargs], ', ')) FROM pg_proc
           WHERE pronamespace = 'inflow'::regnamespace AND obj_description(oid, 'pg_proc') !~ '^Internal'"""
    )
    assert sorted(re.findall(r"^\| `(\w+\(.*?\))` \|", REFERENCE, re.MULTILINE)) == sorted(functions)

    relations = db.rows(
        """SELECT relname, ARRAY(SELECT attname::text FROM pg_attribute WHERE attrelid = oid AND attnum > 0 ORDER BY attnum)
           FROM pg_class WHERE relnamespace = 'inflow'::regnamespace AND obj_description(oid, 'pg_class') !~ '^Internal'"""
    )
    rows = re.findall(r"^\| `.*", REFERENCE.split("## Views and tables")[1].split("\n## ")[0], re.MULTILINE)
    assert {names[0]: names[1:] for names in (re.findall(r"`(\w+)`", row) for row in rows)} == dict(relations)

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
