"""The real build of version 0.1.0 leaves work of every kind, and this build must finish it.

It takes a build of its own, so `make test` does not collect it. `make soak` runs it.
"""

import os
import shutil
import subprocess

from harness import Link
from support import ROOT, TABLE, install_release, new_role

VERSION, COMMIT = "0.1.0", "38bb820"
GATED = """CREATE FUNCTION gate(n int) RETURNS bool LANGUAGE sql
    AS 'SELECT CASE n WHEN 500 THEN pg_advisory_xact_lock_shared(1) IS NOT NULL END';
    ALTER TABLE later ADD CHECK (gate(id))"""


def build_library(server, work):
    """Puts it in the server's own directory, from which `dynamic_library_path` can take it."""
    archive = subprocess.run(["git", "archive", COMMIT], cwd=ROOT, check=True, stdout=subprocess.PIPE).stdout
    subprocess.run(["tar", "-x"], input=archive, cwd=work, check=True)
    command = ["cargo", "pgrx", "package", "--debug", "--pg-config", server.pg_config, "--out-dir", work / "built"]
    features = ["--no-default-features", "--features", f"extension pg{server.major}"]
    environment = os.environ | {"CARGO_TARGET_DIR": f"{os.environ['CARGO_TARGET_DIR']}/old-release"}
    subprocess.run([*command, *features], cwd=work, env=environment, check=True)
    shutil.copy(next((work / "built").rglob("pg_inflow.so")), server.home)


def test_all_that_the_old_build_left_is_whole_and_works_after_the_update(own_link, tmp_path):
    link = own_link()
    source, db, server = link.source, link.target, link.target.server
    phased = Link(source, db, "phased")
    build_library(server, tmp_path)
    db.run("DROP EXTENSION pg_inflow")
    server.configure(dynamic_library_path=f"{server.home}:$libdir")
    server.restart()
    install_release(db, VERSION, library="pg_inflow")

    link.both(TABLE, "CREATE TABLE later (id int PRIMARY KEY, v text); CREATE TABLE paid (id int PRIMARY KEY)")
    source.run("INSERT INTO later SELECT generate_series(1, 1000); CREATE PUBLICATION payments FOR TABLE paid")
    app, operator = new_role(db), new_role(db)
    db.run(
        f"""{GATED}; ALTER TABLE t ADD CHECK (id <> 0); CREATE VIEW mine AS SELECT name, state FROM inflow.subscriptions;
            SELECT inflow.enable_inbox('t'), inflow.grant_inbox('{app}');
            GRANT EXECUTE ON FUNCTION inflow.origin_create TO {operator}"""
    )
    link.start("FOR TABLE t", on_error="quarantine")
    phased.create(publications="{payments}", two_phase=server.major >= 15)
    phased.wait()
    source.run(
        "INSERT INTO t VALUES (1), (2), (3)", "INSERT INTO t VALUES (0)", "UPDATE t SET v = 'behind' WHERE id = 0"
    )
    link.wait(allow_quarantined=True)
    leased = db.value("SELECT id FROM inflow.claim_events(1, lease => '1 hour')")
    db.run(*["SELECT inflow.fail_event(id, 'no', retry_in => '0') FROM inflow.claim_events(1)"] * 10)
    assert db.value("SELECT count(*) FROM inflow.dead_events") == 1

    blocker = db.connect()
    blocker.execute("SELECT pg_advisory_lock(1)")
    source.run("ALTER PUBLICATION pub ADD TABLE later")
    link.call("refresh_subscription")
    db.until("SELECT count(*) = 1 FROM pg_locks WHERE NOT granted")
    source.run(
        "UPDATE later SET v = 'backlog' WHERE id < 10", "BEGIN; INSERT INTO paid VALUES (1); PREPARE TRANSACTION 'p'"
    )
    db.until("SELECT count(*) > 0 FROM inflow.table_backlog")
    db.until(f"SELECT count(*) = {int(server.major >= 15)} FROM pg_prepared_xacts")

    server.configure(dynamic_library_path="$libdir")
    server.restart()
    blocker.close()
    db.run("SET lock_timeout = '10s'; ALTER EXTENSION pg_inflow UPDATE")
    source.run("COMMIT PREPARED 'p'")

    phased.assert_same("paid")
    link.wait(allow_quarantined=True)
    db.run("ALTER TABLE t DROP CONSTRAINT t_id_check")
    assert link.call("replay_quarantined") == 2
    link.assert_same("t", "later")
    assert db.column("SELECT state FROM mine") == ["streaming"] * 2
    assert db.as_user(operator).value("SELECT inflow.origin_create('mine')")
    consumer = db.as_user(app)
    assert consumer.value("SELECT inflow.requeue_dead_events()") == 1
    claimed = consumer.column("SELECT table_name || (new_data ->> 'id') FROM inflow.claim_events(100)")
    assert sorted(claimed) == ["t0", "t2", "t3"]
    assert consumer.value("SELECT inflow.ack_events(%s)", [[leased]]) == 1
