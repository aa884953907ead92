"""When publications change, each change arrives, or a stop or a row of `health` says that it may not have."""

import pytest

from support import TABLE, fails, needs, notices


@pytest.mark.parametrize("copy_data", [True, False])
def test_a_publication_that_is_younger_than_the_position_can_be_added(link, copy_data):
    link.both("CREATE TABLE t (n int)", "CREATE TABLE u (n int)", "CREATE TABLE w (n int)")
    link.start("FOR TABLE t")
    link.call("disable_subscription")
    link.source.run("INSERT INTO t VALUES (1)", "CREATE PUBLICATION second FOR TABLE u")
    link.call("alter_subscription", publications="{pub,second}", copy_data=copy_data)
    link.source.run("INSERT INTO u VALUES (2)", "INSERT INTO t VALUES (2)", "CREATE PUBLICATION third FOR TABLE w")
    link.call("alter_subscription", publications="{pub,second,third}", copy_data=copy_data)
    link.source.run("INSERT INTO w VALUES (3)", "INSERT INTO u VALUES (3); INSERT INTO t VALUES (3)")
    link.call("enable_subscription")
    link.assert_same("t", "u", "w")
    assert link.status("errors") == 0


@pytest.mark.parametrize("follow_schema", [False, True])
@pytest.mark.parametrize("lists", [["{other}"], ["{pub,other}", "{other}"]])
@pytest.mark.parametrize("is_young", [False, True])
def test_a_publication_that_is_taken_out_still_brings_its_backlog(link, is_young, lists, follow_schema):
    link.both(TABLE)
    link.source.run("INSERT INTO t VALUES (1), (2)", "SELECT" if is_young else "CREATE PUBLICATION other")
    link.start("FOR TABLE t", follow_schema=follow_schema)
    link.call("disable_subscription")
    link.source.run("INSERT INTO t VALUES (3); UPDATE t SET v = 'new'; DELETE FROM t WHERE id = 2")
    link.source.run("CREATE PUBLICATION other FOR TABLE t" if is_young else "ALTER PUBLICATION other ADD TABLE t")
    for number, publications in enumerate(lists, 4):
        link.call("alter_subscription", publications=publications)
        link.source.run(f"INSERT INTO t VALUES ({number})")
    link.source.run("DROP PUBLICATION pub", "INSERT INTO t VALUES (9)")
    link.call("enable_subscription")
    link.assert_same("t")
    assert link.status("errors") == 0


@pytest.mark.any_provider
def test_a_publication_can_be_dropped_as_soon_as_it_is_taken_out(old_link):
    link = old_link()
    link.both(TABLE)
    link.start()
    link.call("disable_subscription")
    link.source.run("INSERT INTO t VALUES (1)", "CREATE PUBLICATION other FOR TABLE t")
    link.call("alter_subscription", publications="{other}")
    link.source.run("DROP PUBLICATION pub", "INSERT INTO t VALUES (2)")
    link.call("enable_subscription")
    link.assert_same("t")
    assert link.status("errors") == 0


@pytest.mark.parametrize("follow_schema", [False, True])
def test_a_publication_that_is_renamed_brings_its_backlog(link, follow_schema):
    link.both(TABLE)
    link.start("FOR TABLE t", follow_schema=follow_schema)
    link.call("disable_subscription")
    link.source.run("INSERT INTO t VALUES (1)", "ALTER PUBLICATION pub RENAME TO other")
    # An older provider fails on a name that is missing, so it cannot be asked for both.
    link.source.run("INSERT INTO t VALUES (2)" if link.source.server.major >= 18 else "SELECT")
    link.call("alter_subscription", publications="{other}", enabled=True)
    link.source.run("INSERT INTO t VALUES (3)")
    link.assert_same("t")
    assert link.status("errors") == 0


def test_a_publication_can_be_dropped_as_soon_as_another_is_added(link):
    link.both(TABLE)
    link.start("FOR TABLE t")
    link.call("disable_subscription")
    link.source.run("INSERT INTO t VALUES (1)", "CREATE PUBLICATION other FOR TABLE t")
    link.call("alter_subscription", publications="{pub,other}")
    link.source.run("DROP PUBLICATION pub", "INSERT INTO t VALUES (2)")
    link.call("alter_subscription", publications="{other}", enabled=True)
    link.assert_same("t")
    assert link.target.column("SELECT kind FROM inflow.health()") == ["may_diverge"] * (link.source.server.major < 18)


@pytest.mark.parametrize("leaves_first", [False, True])
@pytest.mark.parametrize(
    "kept, moved", [("WITH (publish = 'insert')", "WITH (publish = 'update')"), ("WHERE (id < 10)", "WHERE (id >= 10)")]
)
def test_a_part_of_a_table_is_shown_only_if_it_leaves_before_the_call(link, kept, moved, leaves_first):
    needs(15 if "WHERE" in kept else 14, link.source)
    link.both(TABLE)
    for name, how in (("kept", kept), ("pub", moved), ("other", moved)):
        link.source.run(f"CREATE PUBLICATION {name} FOR TABLE t {how}")
    link.create(publications="{kept,pub}")
    link.wait()
    link.source.run("ALTER PUBLICATION pub DROP TABLE t" if leaves_first else "SELECT")
    link.call("alter_subscription", publications="{kept,other}")
    link.wait()
    assert link.target.column("SELECT kind FROM inflow.health()") == ["may_diverge"] * leaves_first


def test_a_root_that_takes_over_from_a_partition_that_left_first_is_shown(link):
    leaves = [f"CREATE TABLE p{n} PARTITION OF t FOR VALUES IN ({n})" for n in (1, 2)]
    link.both(f"{TABLE} PARTITION BY LIST (id)", *leaves)
    link.start("FOR TABLE p1")
    link.source.run("ALTER PUBLICATION pub DROP TABLE p1")
    link.source.run("CREATE PUBLICATION other FOR TABLE t WITH (publish_via_partition_root)")
    link.call("alter_subscription", publications="{other}")
    link.wait()
    assert link.target.column("SELECT kind FROM inflow.health()") == ["may_diverge"]


@pytest.mark.parametrize("follow_schema", [False, True])
@pytest.mark.parametrize(
    "first, then",
    [
        ("DROP PUBLICATION pub", "CREATE PUBLICATION other FOR TABLE t"),
        ("ALTER PUBLICATION pub RENAME TO interim", "ALTER PUBLICATION interim RENAME TO other"),
        ("ALTER PUBLICATION pub RENAME TO other; CREATE PUBLICATION pub", "SELECT"),
    ],
)
def test_a_change_that_neither_list_of_publications_sends_is_healed_or_shown(link, first, then, follow_schema):
    needs(18, link.source)
    link.both(TABLE)
    link.start("FOR TABLE t", follow_schema=follow_schema)
    link.call("disable_subscription")
    link.source.run(first, "INSERT INTO t VALUES (1)", then)
    link.call("alter_subscription", publications="{other}", copy_data=False, enabled=True)
    link.wait()
    assert link.target.column("SELECT kind FROM inflow.health()") == ["may_diverge"] * (not follow_schema)
    assert link.target.value("SELECT count(*) FROM t") == follow_schema


def test_a_change_from_while_the_new_publication_was_uncommitted_is_a_stop(link):
    link.both(TABLE)
    link.start("FOR TABLE t")
    with link.source.connect() as migration, link.source.connect() as writer:
        migration.execute("BEGIN; CREATE PUBLICATION other FOR TABLE t")
        writer.execute("BEGIN; INSERT INTO t VALUES (1)")
        migration.execute("COMMIT")
        link.call("alter_subscription", publications="{other}")
        writer.execute("COMMIT")
    link.until("error_message ~ 'did not exist'")


@pytest.mark.parametrize("narrow", ["t WHERE (id > 1)", "t (id)"])
def test_a_keyless_table_that_is_published_more_widely_shows_until_it_is_copied_again(link, narrow):
    needs(15, link.source)
    link.both("CREATE TABLE t (id int, v text)")
    link.source.run("INSERT INTO t VALUES (1, 'a'), (2, 'b')", "CREATE PUBLICATION other FOR TABLE t")
    link.start(f"FOR TABLE {narrow}")
    link.call("alter_subscription", publications="{other}")
    doubts = "SELECT count(*) FROM inflow.health() WHERE kind = 'may_diverge'"
    assert link.target.value(doubts) == 1
    link.call("resync_table", "t")
    link.assert_same("t")
    assert link.target.value(doubts) == 0


def test_one_that_is_taken_out_brings_its_backlog_beside_one_that_was_dropped(link):
    link.both(TABLE)
    link.source.run("CREATE PUBLICATION pub FOR TABLE t; CREATE PUBLICATION dropped")
    link.create(publications="{pub,dropped}")
    link.wait()
    link.call("disable_subscription")
    link.source.run("DROP PUBLICATION dropped", "INSERT INTO t VALUES (1)", "CREATE PUBLICATION other FOR TABLE t")
    link.call("alter_subscription", publications="{other}", enabled=True)
    link.assert_same("t")


@pytest.mark.parametrize("is_young, is_prepared", [(True, False), (False, True)])
def test_publications_do_not_change_under_a_transaction_that_they_could_not_send(link, is_young, is_prepared):
    link.both(TABLE)
    link.source.run("SELECT" if is_young else "CREATE PUBLICATION other")
    link.start("FOR TABLE t")
    with link.source.connect() as older, link.source.connect() as younger:
        older.execute("BEGIN; INSERT INTO t VALUES (1)" + f"; PREPARE TRANSACTION '{link.name}'" * is_prepared)
        link.source.run("CREATE PUBLICATION other FOR TABLE t" if is_young else "ALTER PUBLICATION other ADD TABLE t")
        younger.execute("BEGIN; INSERT INTO t VALUES (2)")
        with fails("55006", link.name if is_prepared else f"process {older.info.backend_pid}"):
            link.call("alter_subscription", publications="{other}")
        older.execute(f"COMMIT PREPARED '{link.name}'" if is_prepared else "COMMIT")
        link.call("alter_subscription", publications="{other}")
        younger.execute("COMMIT")
    link.assert_same("t")


def test_a_publication_that_was_made_again_is_an_error_that_stands(link):
    link.both(TABLE)
    link.start()
    link.source.run("DROP PUBLICATION pub; CREATE PUBLICATION pub FOR ALL TABLES", "INSERT INTO t VALUES (0)")
    link.assert_same("t")
    link.source.run(
        "DROP PUBLICATION pub",
        "INSERT INTO t VALUES (1)",
        "CREATE PUBLICATION pub FOR ALL TABLES",
        "INSERT INTO t VALUES (2)",
    )
    link.until("errors > 2 AND error_sqlstate = '42704' AND error_hint ~ 'restart_subscription'")
    assert link.target.column("SELECT id FROM t") == [0]
    link.call("restart_subscription")
    link.assert_same("t")


@pytest.mark.parametrize("follow_schema", [False, True])
@pytest.mark.parametrize("narrow", ["WITH (publish = 'insert')", "WHERE (id < 0)"])
def test_a_narrower_publication_that_stays_hides_no_gap(link, narrow, follow_schema):
    needs(15 if "WHERE" in narrow else 14, link.source)
    link.both(TABLE, "CREATE TABLE u (id int)")
    link.source.run(
        "INSERT INTO t VALUES (1); CREATE PUBLICATION pub FOR TABLE t; CREATE PUBLICATION other FOR TABLE t"
    )
    link.source.run(f"CREATE PUBLICATION narrow FOR TABLE u, t {narrow}")
    link.create(publications="{pub,narrow}", follow_schema=follow_schema)
    link.wait()
    link.call("disable_subscription")
    link.source.run("ALTER PUBLICATION pub DROP TABLE t", "UPDATE t SET v = 'new'")
    link.source.run("ALTER TABLE u ADD w int" if follow_schema else "SELECT")
    link.call("alter_subscription", publications="{other,narrow}", enabled=True)
    link.assert_same("t")
    assert link.target.column("SELECT kind FROM inflow.health()") == ["may_diverge"] * (not follow_schema)


def test_partitions_that_take_over_from_a_root_that_left_first_are_shown(link):
    link.both(f"{TABLE} PARTITION BY LIST (id)", "CREATE TABLE leaf PARTITION OF t DEFAULT")
    link.start("FOR TABLE t WITH (publish_via_partition_root)")
    link.call("disable_subscription")
    link.source.run("CREATE PUBLICATION other FOR TABLE t; ALTER PUBLICATION pub DROP TABLE t")
    link.call("alter_subscription", publications="{other}", copy_data=False, enabled=True)
    link.wait()
    assert link.target.column("SELECT problem ~ 'leaf' FROM inflow.health() WHERE kind = 'may_diverge'") == [True]


def test_one_with_more_columns_can_replace_one_that_is_dropped(link):
    needs(15, link.source)
    link.both(TABLE)
    link.start("FOR TABLE t (id)")
    link.call("disable_subscription")
    link.source.run("CREATE PUBLICATION other FOR TABLE t", "INSERT INTO t VALUES (1, 'a')", "DROP PUBLICATION pub")
    link.call("alter_subscription", publications="{other}", enabled=True)
    link.assert_same("t")


def test_one_that_is_missing_after_it_was_added_is_a_stop(link):
    link.both(TABLE)
    link.start("")
    link.source.run("CREATE PUBLICATION other FOR TABLE t")
    link.call("alter_subscription", publications="{pub,other}")
    link.wait()
    rename = "ALTER PUBLICATION {} RENAME TO {}".format
    link.backlog(rename("other", "away"), "INSERT INTO t VALUES (1)", rename("away", "other"))
    link.until("error_message ~ 'did not exist'")


def widen(link, how, publication):
    """Gives the subscription `publication` in the place of `pub`, by either call."""
    if how == "refresh":
        link.source.run(f"ALTER PUBLICATION pub SET TABLE {publication.split(' WITH ')[0]}")
        link.call("refresh_subscription")
    else:
        link.source.run(f"CREATE PUBLICATION other FOR TABLE {publication}")
        names = ["other" if name == "pub" else name for name in link.status("publications")]
        link.call("alter_subscription", publications=f"{{{','.join(names)}}}")


@pytest.mark.parametrize("how", ["refresh", "alter"])
@pytest.mark.parametrize("first, wider", [("t (id, v)", "t"), ("t (id, v)", "t (id, v, x)"), ("t", "t (id, v, x)")])
def test_a_column_that_is_filled_before_it_is_published_gets_its_values(link, how, first, wider):
    needs(15, link.source)
    link.both(TABLE)
    link.source.run("INSERT INTO t VALUES (1), (2)")
    link.start(f"FOR TABLE {first}")
    link.source.run("ALTER PUBLICATION pub SET TABLE t (id, v)")
    link.both("ALTER TABLE t ADD x int")
    link.source.run("UPDATE t SET x = 7")
    widen(link, how, wider)
    link.assert_same("t")


def test_a_new_generated_column_gets_its_values_once_it_is_published(link):
    needs(18, link.source)
    link.both(TABLE)
    link.source.run("INSERT INTO t VALUES (1)")
    link.start("FOR TABLE t")
    link.target.run("ALTER TABLE t ADD x int")
    link.source.run("ALTER TABLE t ADD x int GENERATED ALWAYS AS (id + 1) STORED")
    link.source.run("ALTER PUBLICATION pub SET (publish_generated_columns = stored)")
    link.call("refresh_subscription")
    link.assert_same("t")


def test_a_refresh_copies_nothing_for_a_column_that_was_always_published(link):
    link.both("CREATE TABLE t (id int)")
    link.start("FOR TABLE t")
    link.both("ALTER TABLE t ADD x int")
    widen(link, "alter", "t")
    link.wait()
    assert link.target.column("SELECT kind FROM inflow.health()") == []


@pytest.mark.parametrize("follow_schema", [False, True])
@pytest.mark.parametrize("how", ["refresh", "alter"])
@pytest.mark.parametrize("idle", ["", "WITH (publish_via_partition_root, publish = 'truncate')"])
def test_a_publication_that_brings_no_rows_hides_no_wider_filter(link, idle, how, follow_schema):
    needs(15, link.source)
    link.both(f"{TABLE} PARTITION BY LIST (id)", "CREATE TABLE leaf PARTITION OF t DEFAULT")
    link.source.run(
        "CREATE PUBLICATION pub FOR TABLE t WHERE (id < 2) WITH (publish_via_partition_root)",
        f"CREATE PUBLICATION idle FOR TABLE t {idle}",
    )
    link.create(publications="{pub,idle}", follow_schema=follow_schema)
    link.wait()
    link.source.run("INSERT INTO t VALUES (1), (2)")
    link.wait()
    assert link.target.column("SELECT id FROM t") == [1]
    widen(link, how, "t WITH (publish_via_partition_root)")
    link.assert_same("t")


@pytest.mark.parametrize("follow_schema", [False, True])
@pytest.mark.parametrize("how", ["refresh", "alter"])
def test_inserts_that_were_left_out_come_once_they_are_published(link, how, follow_schema):
    link.both(TABLE)
    link.start("FOR TABLE t WITH (publish = 'update, delete')", follow_schema=follow_schema)
    link.source.run("INSERT INTO t VALUES (1)")
    link.source.run("ALTER PUBLICATION pub SET (publish = 'insert, update, delete')" if how == "refresh" else "SELECT")
    widen(link, how, "t")
    link.assert_same("t")


@pytest.mark.parametrize("follow_schema", [False, True])
@pytest.mark.parametrize("how", ["refresh", "alter"])
def test_inserts_that_another_publication_takes_over_late_are_added(link, how, follow_schema):
    link.both(TABLE)
    link.source.run("CREATE PUBLICATION pub FOR TABLE t", "CREATE PUBLICATION other")
    link.create(publications="{pub,other}" if how == "refresh" else "{pub}", follow_schema=follow_schema)
    link.wait()
    link.source.run("ALTER PUBLICATION pub SET (publish = 'update, delete')", "INSERT INTO t VALUES (1)")
    link.source.run("ALTER PUBLICATION other ADD TABLE t")
    link.call("refresh_subscription") if how == "refresh" else link.call("alter_subscription", publications="{other}")
    link.assert_same("t")


@pytest.mark.parametrize("follow_schema", [False, True])
def test_publications_that_come_to_leave_inserts_out_copy_nothing(link, follow_schema):
    link.both(TABLE)
    link.source.run("INSERT INTO t VALUES (1)")
    link.start("FOR TABLE t WITH (publish = 'insert')", follow_schema=follow_schema)
    link.source.run("DELETE FROM t", "ALTER PUBLICATION pub SET (publish = 'delete')", "INSERT INTO t VALUES (2)")
    link.source.run("CREATE PUBLICATION other FOR TABLE t WITH (publish = 'update')")
    link.call("alter_subscription", publications="{pub,other}")
    link.wait()
    assert link.target.column("SELECT id FROM t") == [1]


@pytest.mark.parametrize("how, options", [("WITH (publish = 'insert')", {}), ("", {"on_conflict": "keep_local"})])
@pytest.mark.parametrize("is_seen_gone", [False, True])
def test_a_table_that_left_first_and_keeps_its_rows_is_shown_beside_its_heal(link, how, options, is_seen_gone):
    link.both(TABLE)
    link.start(f"FOR TABLE t {how}", follow_schema=True, **options)
    link.call("alter_subscription", enabled=is_seen_gone)
    link.source.run("ALTER PUBLICATION pub DROP TABLE t", "INSERT INTO t VALUES (1)")
    if is_seen_gone:
        link.wait()
    link.source.run(f"CREATE PUBLICATION other FOR TABLE t {how}")
    link.call("alter_subscription", publications="{other}", enabled=True)
    remake = "CREATE TABLE u (LIKE t INCLUDING ALL); INSERT INTO u TABLE t; DROP TABLE t; ALTER TABLE u RENAME TO t"
    for change in ("ALTER TABLE t ADD x int", f"{remake}; ALTER PUBLICATION other ADD TABLE t"):
        link.source.run(change)
        link.assert_same("t")
        assert link.target.column("SELECT kind FROM inflow.health()") == ["may_diverge"]


@pytest.mark.parametrize("follow_schema", [False, True])
@pytest.mark.parametrize(
    "then",
    [
        "CREATE PUBLICATION other FOR TABLE t",
        "CREATE PUBLICATION other FOR TABLE t WITH (publish_via_partition_root)",
        "ALTER TABLE t DETACH PARTITION leaf; CREATE PUBLICATION other FOR TABLE leaf",
    ],
)
def test_a_table_that_left_first_is_warned_of_whatever_takes_over_its_rows(link, then, follow_schema):
    link.both(f"{TABLE} PARTITION BY LIST (id)", "CREATE TABLE leaf PARTITION OF t DEFAULT")
    link.start("FOR TABLE t WITH (publish_via_partition_root)", follow_schema=follow_schema)
    link.call("disable_subscription")
    link.source.run("ALTER PUBLICATION pub DROP TABLE t", "INSERT INTO t VALUES (1)", then)
    with link.target.connect() as session:
        warnings = notices(session)
        session.execute(link.statement("alter_subscription", publications="{other}", enabled=True))
    assert any(warning.message.endswith("may be missing: public.t") for warning in warnings)
    link.assert_same("leaf")


def test_a_row_filter_that_fails_names_the_way_out(link):
    needs(15, link.source)
    link.both(TABLE)
    link.start("FOR TABLE t WHERE (1 / id > 0)")
    link.source.run("INSERT INTO t VALUES (0)", "ALTER PUBLICATION pub SET TABLE t")
    link.until("error_message ~ 'division by zero' AND error_hint ~ 'restart_subscription'")
    link.call("restart_subscription")
    link.assert_same("t")


@pytest.mark.parametrize("unusable", ["t (id)", "t, u WHERE (1 / id > 0)"])
def test_what_becomes_of_a_publication_that_was_taken_out_stops_nothing(link, unusable):
    needs(15, link.source)
    link.both(TABLE, "CREATE TABLE u (id int PRIMARY KEY)")
    link.source.run("CREATE PUBLICATION pub FOR TABLE t", "CREATE PUBLICATION old FOR TABLE t")
    link.create(publications="{pub,old}")
    link.wait()
    link.call("alter_subscription", publications="{pub}", enabled=False)
    link.source.run(f"ALTER PUBLICATION old SET TABLE {unusable}", "INSERT INTO u VALUES (0); INSERT INTO t VALUES (1)")
    link.call("enable_subscription")
    link.assert_same("t")
    assert link.status("errors") == 0


@pytest.mark.parametrize("publications", ["{pub,other}", "{other}"])
def test_a_publication_whose_columns_stop_the_stream_can_be_replaced(link, publications):
    needs(15, link.source)
    link.both(TABLE)
    link.source.run("CREATE PUBLICATION pub FOR TABLE t", "CREATE PUBLICATION narrow FOR TABLE t")
    link.create(publications="{narrow,pub}")
    link.wait()
    link.source.run("ALTER PUBLICATION narrow SET TABLE t (id)", "INSERT INTO t VALUES (1, 'a')")
    link.until("error_sqlstate = '0A000'")
    link.source.run("CREATE PUBLICATION other FOR TABLE t")
    link.call("alter_subscription", publications=publications)
    link.until("error_message IS NULL")
    link.assert_same("t")


@pytest.mark.parametrize("is_mended", [False, True])
def test_a_publication_whose_columns_stop_the_stream_can_be_taken_out(link, is_mended):
    needs(15, link.source)
    link.both(TABLE, "CREATE TABLE u (id int PRIMARY KEY)")
    link.source.run("CREATE PUBLICATION pub FOR TABLE t", "CREATE PUBLICATION narrow FOR TABLE t, u")
    link.create(publications="{pub,narrow}")
    link.wait()
    link.source.run("ALTER PUBLICATION narrow SET TABLE t (id), u", "INSERT INTO t VALUES (1, 'a')")
    link.until("error_sqlstate = '0A000' AND error_hint ~ 'alter_subscription'")
    link.source.run("INSERT INTO u VALUES (1)", "ALTER PUBLICATION pub ADD TABLE u")
    link.source.run("ALTER PUBLICATION narrow SET TABLE t, u" if is_mended else "SELECT")
    link.call("alter_subscription", publications="{pub}")
    link.until("error_message IS NULL")
    link.assert_same("t", "u")
    assert link.target.column("SELECT kind FROM inflow.health()") == ["may_diverge"] * 2
