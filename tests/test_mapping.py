"""Other names, several providers in one table, masked values, and the conflict handler."""

import json

import pytest

from harness import Link
from support import TABLE, fails, needs

PEOPLE = """CREATE TABLE people (id int PRIMARY KEY, email text, card text, bio text);
    ALTER TABLE people ALTER bio SET STORAGE EXTERNAL"""


def rule(table="people", **keys):
    return json.dumps({"tables": {f"public.{table}": keys}})


@pytest.fixture
def shards(new_link):
    east, other = new_link(), new_link()
    west = Link(other.source, east.target, other.name)
    for link, region in ((east, "east"), (west, "west")):
        link.source.run(TABLE, f"INSERT INTO t VALUES (1, '{region}'), (2, '{region}')")
        link.start(create_tables=True, follow_schema=True, mapping=json.dumps({"source": {"region": region}}))
    return east, west


@pytest.mark.parametrize(
    "mapping, path",
    [
        ('{"table": {}}', "table"),
        (rule(omit=["nothing"]), "omit"),
        (rule(omit=["id"]), "omit"),
        (rule(rename={"email": "card"}), "card"),
        (rule(set={"email": "1; DROP TABLE people"}), "set.*email"),
        (rule(set={"email": "(SELECT 1)"}), "set.*email"),
        (rule(set={"id": "id + random()::int"}), "set.*id"),
        (rule("nobody", omit=["x"]), "nobody"),
    ],
)
def test_a_rule_that_cannot_work_is_refused_with_its_path(link, mapping, path):
    link.both(PEOPLE)
    link.start()
    with pytest.raises(Exception, match=path):
        link.call("alter_subscription", mapping=mapping)
    assert link.status("mapping") is None


def test_a_masked_value_is_in_no_conflict_quarantine_event_or_log(link):
    link.both(PEOPLE)
    link.target.run("ALTER TABLE people ADD CHECK (id <> 3); INSERT INTO people VALUES (2)")
    link.target.run("SELECT inflow.enable_inbox('people', initial_copy => true)")
    link.source.run("INSERT INTO people VALUES (1, 'sesame', 'sesame')")
    link.start(
        mapping=rule(omit=["card"], set={"email": "md5(email)"}), on_conflict="apply_remote", on_error="quarantine"
    )
    link.source.run(*(f"INSERT INTO people VALUES ({id}, 'sesame', 'sesame')" for id in (2, 3)))
    link.wait(allow_quarantined=True)
    assert link.status("(conflicts, quarantined)::text") == "(1,1)"
    stored = ["people", "inflow.conflicts", "inflow.quarantine", "inflow.event_inbox"]
    text = str([link.target.column(f"SELECT t::text FROM {table} AS t") for table in stored])
    text += str([bytes(it) for it in link.target.column("SELECT messages FROM inflow.held_messages")])
    assert "sesame" not in text + link.target.server.log_text()[-20000:]
    link.target.run("ALTER TABLE people DROP CONSTRAINT people_id_check")
    link.call("replay_quarantined")
    assert link.target.value("SELECT count(*) FROM people WHERE email = md5('sesame') AND card IS NULL") == 3
    assert link.target.rows(link.statement("verify"))[0][1:] == (3, 0, 0, 0)


def test_an_expression_over_a_large_value_that_was_not_sent_is_right_or_stops(link):
    link.both(PEOPLE)
    link.source.run("INSERT INTO people VALUES (1, 'a', 'b', repeat('x', 9000))")
    link.start(mapping=rule(set={"bio": "md5(bio)"}))
    link.source.run("UPDATE people SET email = 'c'")
    link.wait()
    assert link.target.value("SELECT bio = md5(repeat('x', 9000)) FROM people")
    link.call("alter_subscription", mapping=rule(set={"bio": "md5(bio || email)"}))
    link.wait()
    link.source.run("UPDATE people SET email = 'd'")
    assert "FULL" in link.until("error_hint")


def test_a_new_mapping_heals_the_tables_that_it_affects_and_no_others(link):
    link.both(PEOPLE, TABLE)
    link.source.run("INSERT INTO people VALUES (1, 'a'); INSERT INTO t VALUES (1, 'a')")
    link.start()
    link.target.run("UPDATE t SET v = 'local'")
    link.call("alter_subscription", mapping=rule(set={"email": "upper(email)"}))
    link.wait()
    assert link.target.rows("SELECT email, v FROM people, t") == [("A", "local")]
    link.call("alter_subscription", mapping="{}")
    link.assert_same("people")


def test_a_shard_touches_only_its_own_rows(shards):
    east, west = shards
    own = "SELECT id, v FROM t WHERE region = 'west' ORDER BY id"
    east.source.run("TRUNCATE t", "INSERT INTO t VALUES (2, 'again')")
    east.wait()
    east.call("resync_table", "t", delete_extra=True)
    east.wait()
    east.target.run("INSERT INTO t (region, id) VALUES ('east', 9)")
    assert east.target.rows(east.statement("verify", repair=True))[0][2:] == (0, 1, 0)
    assert east.target.rows(own) == west.source.rows("TABLE t")
    assert east.target.rows(own.replace("west", "east")) == [(2, "again")]


@pytest.mark.parametrize("migration", ["ADD w int NOT NULL DEFAULT 7", "RENAME v TO w", "ALTER id TYPE bigint"])
def test_shards_that_run_one_migration_at_different_times_do_not_disturb_each_other(shards, migration):
    for first, second in (shards, reversed(shards)):
        first.source.run(f"ALTER TABLE t {migration}", "UPDATE t SET id = id + 10")
        first.wait()
        second.source.run("UPDATE t SET id = id + 100")
        second.wait()
    ours = "SELECT to_jsonb(t) - 'region' FROM t WHERE region = %s ORDER BY id"
    for link, region in zip(shards, ("east", "west"), strict=True):
        assert link.target.column(ours, [region]) == link.source.column("SELECT to_jsonb(t) FROM t ORDER BY id")


def test_a_handler_merges_rows_or_leaves_them_to_the_policy(link):
    link.both(TABLE)
    link.target.run(
        """CREATE FUNCTION merge(relation regclass, kind text, local_row jsonb, remote_row jsonb) RETURNS jsonb LANGUAGE sql
           AS $$ SELECT remote_row || jsonb_build_object('v', (local_row ->> 'v') || (remote_row ->> 'v'))
                 WHERE local_row ->> 'id' = '1' $$""",
        "INSERT INTO t VALUES (1, 'ours'), (2, 'ours')",
    )
    link.start(conflict_handler="merge", on_conflict="keep_local")
    link.source.run("INSERT INTO t VALUES (1, '+theirs'), (2, '+theirs')")
    link.wait()
    assert link.target.column("SELECT v FROM t ORDER BY id") == ["ours+theirs", "ours"]
    assert link.target.column("SELECT resolution FROM inflow.conflicts ORDER BY id") == ["handler", "keep_local"]
    with fails("22023", "now.*conflict_handler"):
        link.call("alter_subscription", conflict_handler="now")


def test_a_handler_s_partial_answer_for_a_missing_row_gets_the_provider_s_other_values(link):
    link.both(TABLE)
    link.target.run(
        "CREATE FUNCTION only_id(regclass, text, jsonb, jsonb) RETURNS jsonb LANGUAGE sql AS $$ SELECT $4 - 'v' $$"
    )
    link.source.run("INSERT INTO t VALUES (1, 'old')")
    link.start(conflict_handler="only_id", copy_data=False)
    link.source.run("UPDATE t SET v = 'new'")
    link.assert_same("t")


def test_a_new_partition_is_attached_though_its_key_s_columns_swap_their_names(link):
    part = "CREATE TABLE t{0} PARTITION OF t FOR VALUES FROM ({0}, 0) TO ({0}, 9); INSERT INTO t VALUES ({0}, 5)"
    link.source.run("CREATE TABLE t (a int, b int, PRIMARY KEY (a, b)) PARTITION BY RANGE (a, b)", part.format(1))
    link.start(create_tables=True, follow_schema=True, mapping=rule("t", rename={"a": "b", "b": "a"}))
    link.source.run(part.format(2))
    link.wait()
    assert link.target.rows("SELECT b, a FROM t ORDER BY b") == [(1, 5), (2, 5)]


@pytest.mark.parametrize("keys", [{"set": {"v": "md5(v)"}}, {"omit": ["v"]}])
def test_a_detached_partition_keeps_its_root_s_mask(link, keys):
    link.source.run(
        f"{TABLE} PARTITION BY LIST (id)",
        "CREATE TABLE one PARTITION OF t FOR VALUES IN (1, 2); INSERT INTO t VALUES (1, 'sesame')",
    )
    link.start(
        "FOR ALL TABLES WITH (publish_via_partition_root)",
        create_tables=True,
        follow_schema=True,
        mapping=rule("t", **keys),
    )
    link.source.run("ALTER TABLE t DETACH PARTITION one", "INSERT INTO one VALUES (2, 'sesame')")
    link.wait()
    link.source.run("UPDATE one SET v = 'sesame!'")
    link.wait()
    assert link.target.rows("SELECT id, one::text ~ 'sesame' FROM one ORDER BY id") == [(1, False), (2, False)]


def test_a_handler_that_returns_the_remote_row_stores_it_exactly(link):
    link.both(
        "CREATE TABLE t (id int PRIMARY KEY, b jsonb, j json, a int[], f float8, big text); ALTER TABLE t ALTER big SET STORAGE EXTERNAL"
    )
    link.target.run(
        "CREATE FUNCTION theirs(regclass, text, jsonb, jsonb) RETURNS jsonb LANGUAGE sql AS 'SELECT $4'",
        "INSERT INTO t VALUES (1)",
    )
    link.start(conflict_handler="theirs")
    link.source.run("""INSERT INTO t VALUES (1, 'null', '{"b":1, "a":2}', '[0:1]={1,2}', '-0', repeat('x', 9000))""")
    link.assert_same("t")
    link.target.run("DELETE FROM t")
    link.source.run("UPDATE t SET a = '{3}'")
    link.assert_same("t")


@pytest.mark.parametrize(
    "keys, migration",
    [
        ({"set": {"email": "'user' || id"}}, "ALTER TABLE people RENAME email TO mail"),
        ({"omit": ["email"]}, "ALTER TABLE people RENAME email TO mail; ALTER TABLE people ADD email text"),
        ({"rename": {"email": "e"}, "set": {"e": "'x'"}}, "ALTER TABLE people RENAME email TO mail"),
        (
            {"into": "folk", "omit": ["email"]},
            "ALTER TABLE people RENAME TO persons; CREATE VIEW people AS TABLE persons",
        ),
    ],
)
def test_a_rename_on_the_provider_stops_the_stream_before_it_gets_around_a_rule(link, keys, migration):
    link.source.run(PEOPLE, "INSERT INTO people VALUES (1, 'sesame')")
    link.start(create_tables=True, follow_schema=True, mapping=rule(**keys))
    link.source.run(migration, "INSERT INTO people VALUES (2, 'sesame')")
    link.until("error_message ~ 'invalid mapping'")
    assert "sesame" not in str(link.target.rows(f"TABLE {keys.get('into', 'people')}"))


def test_a_mask_stays_with_a_renamed_table_and_a_restart_asks_for_its_name(link):
    link.source.run(PEOPLE, "INSERT INTO people VALUES (1, 'sesame')")
    link.start(create_tables=True, follow_schema=True, mapping=rule(set={"email": "md5(email)"}))
    link.source.run("ALTER TABLE people RENAME TO folk", "INSERT INTO folk VALUES (2, 'sesame')")
    link.wait()
    with fails("22023", "renamed the table.*folk"):
        link.call("restart_subscription")
    link.call("alter_subscription", mapping=rule("folk", set={"email": "md5(email)"}))
    link.call("restart_subscription")
    link.wait()
    assert link.target.value("SELECT count(*) FROM folk WHERE email = md5('sesame')") == 2


@pytest.mark.parametrize("by_root", [False, True])
def test_a_rule_reaches_partitions_and_children_and_no_second_one_displaces_it(link, by_root):
    link.source.run(
        """CREATE TABLE p (id int, a text, b text) PARTITION BY LIST (id); CREATE TABLE p1 PARTITION OF p DEFAULT;
           CREATE TABLE u (a text, id int); CREATE TABLE kid () INHERITS (u)""",
        "INSERT INTO p VALUES (1, 'sesame'); INSERT INTO kid VALUES ('sesame', 1)",
    )
    tables = {"p": {"omit": ["a"]}, "u": {"omit": ["a"]}}
    link.start(
        f"FOR ALL TABLES WITH (publish_via_partition_root = {by_root})",
        create_tables=True,
        mapping=json.dumps({"tables": tables}),
    )
    link.source.run("INSERT INTO p VALUES (2, 'sesame'); INSERT INTO kid VALUES ('sesame', 2)")
    link.wait()
    assert link.target.rows("SELECT * FROM p, kid WHERE p.id = kid.id") == [(1, None, 1), (2, None, 2)]
    with fails("22023", "holds for table"):
        link.call("alter_subscription", mapping=json.dumps({"tables": tables | {"p1": {"omit": ["b"]}}}))
    if by_root:
        with fails("22023", "exclude.*published as those of"):
            link.call("alter_subscription", mapping=json.dumps({"tables": tables, "exclude": ["p1"]}))


def test_one_shards_mapping_cannot_take_or_break_anothers_rows(shards):
    east, west = shards
    east.source.run("TRUNCATE t", "INSERT INTO t VALUES (9, 'east')")
    east.wait()
    with fails("22023", "source.*has that source"):
        east.call("alter_subscription", mapping='{"source": {"region": "west"}}')
    with fails("22023", "source.region.*primary key"):
        east.call("alter_subscription", mapping="{}")
    east.call("alter_subscription", mapping='{"source": {"region": "east"}, "tables": {"t": {"rename": {"v": "w"}}}}')
    west.source.run("INSERT INTO t VALUES (3, 'west')")
    east.wait()
    west.wait()
    assert east.target.rows("SELECT id, v, w FROM t WHERE id > 2 ORDER BY id") == [(3, "west", None), (9, None, "east")]


@pytest.mark.parametrize("keys", [{"set": {"email": "md5(email)"}}, {"omit": ["email"]}])
def test_columns_that_trade_names_get_around_no_mask_without_follow_schema(link, keys):
    link.both(PEOPLE)
    link.start(mapping=rule(**keys))
    link.source.run("ALTER TABLE people DROP bio", "INSERT INTO people VALUES (1, 'sesame')")
    link.wait()
    trade = (f"ALTER TABLE people RENAME {a} TO {b}" for a, b in [("email", "x"), ("card", "email"), ("x", "card")])
    link.source.run(*trade, "INSERT INTO people VALUES (2, 'sesame')")
    link.until("""error_message ~ 'renamed column "email" to "card"'""")
    assert link.target.rows("SELECT id, card FROM people") == [(1, None)]


@pytest.mark.parametrize(
    "option, changes",
    [
        ("streaming", ["RENAME email TO x", "RENAME card TO email", "RENAME x TO card"]),
        ("two_phase", ["DROP card", "RENAME email TO card"]),
    ],
)
def test_a_rename_gets_around_no_mask_before_it_commits(link, option, changes):
    needs(15 if option == "two_phase" else 14, link.source)
    link.both(PEOPLE)
    link.start(mapping=rule(omit=["email"]), **{option: True})
    renames = [f"ALTER TABLE people {change}" for change in changes]
    rows = "INSERT INTO people SELECT i, 'sesame' FROM generate_series(1, 2000) i"
    prepare = [f"PREPARE TRANSACTION '{link.name}'"] * (option == "two_phase")
    with link.source.connect() as session:
        for end in ("ROLLBACK", "COMMIT"):
            session.execute("; ".join(["BEGIN", *renames, rows, *prepare]))
            link.source.run("SELECT pg_logical_emit_message(true, 'flush', '')")
            link.until("error_message ~ 'an open transaction'")
            session.execute(f"{end} PREPARED '{link.name}'" if prepare else end)
            link.until("error_message IS NULL" if end == "ROLLBACK" else "error_message ~ 'renamed column'")
    assert link.target.value("SELECT count(*) FROM people") == 0


@pytest.mark.parametrize("on_error", ["retry", "quarantine"])
def test_a_rename_that_is_read_while_a_transaction_is_applied_gets_around_no_mask(link, on_error):
    link.source.run("CREATE TABLE people (id int PRIMARY KEY, email text, card text)")
    link.start(create_tables=True, on_error=on_error, mapping=rule(set={"email": "'hidden'"}))
    link.source.run(
        """INSERT INTO people SELECT i, '', repeat('x', 2000) FROM generate_series(1, 3000) i;
        ALTER TABLE people RENAME email TO x; ALTER TABLE people RENAME card TO email; ALTER TABLE people RENAME x TO card;
        INSERT INTO people VALUES (0, 'sesame', '')"""
    )
    link.until("error_message ~ 'invalid mapping'")
    assert link.target.value("SELECT count(*) FROM people") == 0 and link.status("quarantined") == 0


def test_an_expression_that_cannot_help_to_find_a_keyless_row_is_refused(link):
    link.both("CREATE TABLE people (n int, email text); ALTER TABLE people REPLICA IDENTITY FULL")
    with fails("22023", "set.*email"):
        link.start(mapping=rule(set={"email": "concat('u@', split_part(email, '@', 2))"}))


def test_one_shard_s_narrower_type_cuts_no_value_of_another(shards):
    east, west = shards
    for link in shards:
        link.source.run("ALTER TABLE t ADD at timestamp", "UPDATE t SET at = '2020-02-02 05:06'")
        link.wait()
    east.source.run("ALTER TABLE t ALTER at TYPE date", "UPDATE t SET v = v")
    hint = east.until("error_hint")
    west.source.run("INSERT INTO t VALUES (3, 'west', '2021-01-01 05:06')")
    west.wait()
    assert west.target.value("SELECT count(*) FROM t WHERE region = 'west' AND at::time = '05:06'") == 3
    west.source.run("ALTER TABLE t ALTER at TYPE date")
    east.target.run(hint.split(": ", 1)[1])
    for link in shards:
        link.wait()


@pytest.mark.parametrize("keys", [{"set": {"v": "md5(v)"}}, {"omit": ["v"]}])
def test_a_table_that_takes_a_rule_s_name_is_masked_whole(link, keys):
    link.source.run(TABLE, "CREATE TABLE shadow (LIKE t INCLUDING ALL); INSERT INTO shadow VALUES (1, 'sesame')")
    link.start(create_tables=True, follow_schema=True, mapping=rule("t", **keys))
    link.source.run("ALTER TABLE t RENAME TO retired; ALTER TABLE shadow RENAME TO t")
    link.wait()
    assert link.target.rows("SELECT id, t::text ~ 'sesame' FROM t") == [(1, False)]


def test_a_column_s_name_that_each_shard_uses_again_loses_no_shard_s_values(shards):
    for link in shards:
        link.source.run("ALTER TABLE t ADD w text; UPDATE t SET w = upper(v)")
        link.wait()
        link.source.run("ALTER TABLE t DROP v; ALTER TABLE t RENAME w TO v; UPDATE t SET id = id")
        link.target.run(link.until("error_hint").split(": ", 1)[1])
        for each in (link, *shards):
            each.wait()
    assert shards[0].target.column("SELECT DISTINCT v = upper(region) FROM t") == [True]


def test_a_partition_that_leaves_and_renames_its_masked_column_is_a_stop(link):
    link.source.run(
        f"{TABLE} PARTITION BY LIST (id)", "CREATE TABLE one PARTITION OF t DEFAULT; INSERT INTO t VALUES (1, 'sesame')"
    )
    options = {"create_tables": True, "follow_schema": True, "mapping": rule("t", set={"v": "md5(v)"})}
    link.start("FOR ALL TABLES WITH (publish_via_partition_root)", **options)
    link.backlog("ALTER TABLE t DETACH PARTITION one; ALTER TABLE one RENAME v TO w; ALTER TABLE one ADD v text")
    link.until("""error_message ~ 'renamed column "v" to "w"'""")
    assert link.target.column("SELECT one::text ~ 'sesame' FROM one") == [False]


@pytest.mark.parametrize("first", [{"exclude": ["public.t"]}, {}])
def test_a_new_mapping_swallows_no_change_of_the_schema(link, first):
    link.source.run(
        "CREATE TYPE mood AS ENUM ('sad')",
        "CREATE TABLE t (id int PRIMARY KEY, n numeric(4, 2), m mood, must int NOT NULL, gone text, card text, k int)",
        "INSERT INTO t VALUES (1, 1, 'sad', 1, 'stays', 'secret', 1)",
    )
    link.start(create_tables=True, follow_schema=True, on_conflict="apply_remote")
    link.call("alter_subscription", mapping=json.dumps(first), enabled=False)
    link.source.run(
        "ALTER TYPE mood RENAME VALUE 'sad' TO 'blue'",
        "ALTER TABLE t ALTER n TYPE numeric(8, 4), ALTER must DROP NOT NULL, DROP gone",
        "ALTER TABLE t DROP CONSTRAINT t_pkey, ADD PRIMARY KEY (id, k)",
        "INSERT INTO t VALUES (1, 1.2345, 'blue', NULL, 'secret', 2)",
    )
    link.call("alter_subscription", mapping=rule("t", omit=["card"], rename={"id": "key"}), enabled=True)
    link.wait()
    assert link.target.column("SELECT t::text FROM t ORDER BY k") == [
        "(1,1.0000,blue,1,stays,,1)",
        "(1,1.2345,blue,,,,2)",
    ]
    assert link.target.rows(link.statement("schema_diff")) == []


def test_an_excluded_table_whose_rule_changes_is_still_healed(link):
    link.source.run("CREATE TABLE t (v text); ALTER TABLE t REPLICA IDENTITY FULL; INSERT INTO t VALUES ('A')")
    link.start(create_tables=True, mapping=rule("t", set={"v": "lower(v)"}))
    for expression, exclude in [("lower(v)", ["public.t"]), ("v || v", ["public.t"]), ("v || v", [])]:
        mapping = {"tables": {"public.t": {"set": {"v": expression}}}, "exclude": exclude}
        link.call("alter_subscription", mapping=json.dumps(mapping))
    link.wait()
    assert link.target.column("TABLE t") == ["AA"]


def test_a_table_that_is_excluded_before_its_copy_gets_a_first_copy(link):
    link.both(TABLE)
    link.source.run("INSERT INTO t VALUES (1); CREATE PUBLICATION pub FOR TABLE t")
    link.create(enabled=False, on_conflict="keep_local")
    link.call("alter_subscription", mapping='{"exclude": ["public.t"]}')
    link.call("alter_subscription", mapping="{}", enabled=True)
    link.assert_same("t")
    assert link.target.column("SELECT kind FROM inflow.health()") == []


def test_a_table_that_returns_to_one_source_of_several_leaves_no_doubt(shards):
    east, _ = shards
    east.call("alter_subscription", mapping=json.dumps({"source": {"region": "east"}, "exclude": ["public.t"]}))
    east.source.run("DELETE FROM t WHERE id = 1")
    east.call("alter_subscription", mapping=json.dumps({"source": {"region": "east"}}))
    east.wait()
    assert east.target.rows("SELECT region, id FROM t ORDER BY 1, 2") == [("east", 2), ("west", 1), ("west", 2)]
    assert east.target.column("SELECT kind FROM inflow.health()") == []


def test_a_mask_that_comes_and_goes_leaves_the_columns_type(link):
    link.source.run("CREATE TABLE t (id int PRIMARY KEY, v varchar(40)); INSERT INTO t VALUES (1, 'a')")
    link.start(create_tables=True, follow_schema=True)
    link.target.run("CREATE VIEW shown AS TABLE t")
    for mapping, value in [(rule("t", set={"v": "upper(v)"}), "A"), ("{}", "a")]:
        link.call("alter_subscription", mapping=mapping)
        link.wait()
        assert link.target.rows("SELECT v, pg_typeof(v)::text FROM shown") == [(value, "character varying")]


@pytest.mark.parametrize("mask", [{"omit": ["n"]}, {"set": {"n": "n::numeric(3, 1)"}}])
def test_a_column_that_is_no_longer_masked_gets_the_providers_type(link, mask):
    link.source.run("CREATE TABLE t (id int PRIMARY KEY, n numeric(4, 2)); INSERT INTO t VALUES (1, 1)")
    link.start(create_tables=True, follow_schema=True, mapping=rule("t", **mask) if "set" in mask else None)
    link.call("alter_subscription", mapping=rule("t", **mask))
    link.wait()
    link.source.run(
        "ALTER TABLE t ALTER n TYPE numeric(9, 4)" if "omit" in mask else "SELECT", "UPDATE t SET n = 1.2345"
    )
    link.wait()
    link.call("alter_subscription", mapping="{}")
    link.assert_same("t")


@pytest.mark.parametrize("create_indexes", [False, True])
@pytest.mark.parametrize("mask", [{"omit": ["v"]}, {"set": {"v": "upper(v)"}}])
def test_a_mask_drops_no_index_or_check(link, mask, create_indexes):
    link.both(TABLE, "ALTER TABLE t ADD UNIQUE (v), ADD CHECK (v <> ''); CREATE INDEX ON t (v) WHERE id > 0")
    link.start(follow_schema=True, create_indexes=create_indexes)
    parts = """SELECT indexrelid FROM pg_index WHERE indrelid = 't'::regclass
        UNION SELECT oid FROM pg_constraint WHERE conrelid = 't'::regclass ORDER BY 1"""
    link.wait()
    before = link.target.column(parts)
    for mapping in (rule("t", **mask), "{}"):
        link.call("alter_subscription", mapping=mapping)
        link.wait()
        assert link.target.column(parts) == before


def test_a_new_mask_reaches_a_table_that_was_just_made_again(link):
    link.source.run(TABLE, "INSERT INTO t VALUES (1, 'secret'), (2, 'secret')")
    link.start(create_tables=True, follow_schema=True)
    link.call("disable_subscription")
    link.source.run("DROP TABLE t", TABLE, "INSERT INTO t VALUES (1, 'secret')")
    link.call("alter_subscription", mapping=rule("t", omit=["v"]), enabled=True)
    link.source.run("INSERT INTO t VALUES (3, 'secret')")
    link.wait()
    assert link.target.rows("TABLE t ORDER BY 1") == [(1, None), (3, None)]


def test_a_new_rule_waits_until_its_table_has_been_renamed_here(link):
    link.source.run(TABLE, "INSERT INTO t VALUES (1, 'secret')")
    link.start(create_tables=True, follow_schema=True)
    link.call("disable_subscription")
    link.source.run("ALTER TABLE t RENAME TO u")
    with fails("55000", "provider's new name"):
        link.call("alter_subscription", mapping=rule("u", omit=["v"]))
    link.call("enable_subscription")
    link.wait()
    link.call("alter_subscription", mapping=rule("u", omit=["v"]))
    link.wait()
    assert link.target.rows("SELECT *, to_regclass('t') FROM u") == [(1, None, None)]


def test_a_table_that_is_mapped_back_onto_its_old_rows_shows_in_health(link):
    link.source.run(TABLE, "INSERT INTO t VALUES (1)")
    link.start(create_tables=True, on_conflict="apply_remote")
    for mapping, doubts in [(rule("t", into="public.u"), []), ("{}", ["may_diverge"])]:
        link.call("alter_subscription", mapping=mapping)
        link.wait()
        assert link.target.column("SELECT kind FROM inflow.health()") == doubts


@pytest.mark.parametrize("mask", [{"omit": ["born"]}, {"set": {"born": "'2000-01-01 12:00'::timestamp"}}])
def test_a_column_that_is_no_longer_masked_keeps_a_type_of_the_users_choice(link, mask):
    link.source.run("CREATE TABLE t (id int PRIMARY KEY, born date); INSERT INTO t VALUES (1, '2020-02-03')")
    link.target.run("CREATE TABLE t (id int PRIMARY KEY, born timestamp); CREATE VIEW shown AS TABLE t")
    link.start(follow_schema=True, mapping=rule("t", **mask))
    link.call("alter_subscription", mapping="{}")
    link.wait()
    assert link.target.column("SELECT born::text FROM shown") == ["2020-02-03 00:00:00"]


@pytest.mark.parametrize("follow_schema", [False, True])
def test_omit_empties_a_column_that_the_provider_has_made_again(link, follow_schema):
    link.both(TABLE)
    link.source.run("INSERT INTO t VALUES (1, 'secret')")
    link.start(follow_schema=follow_schema)
    link.call("disable_subscription")
    link.source.run("ALTER TABLE t DROP v, ADD v text")
    link.call("alter_subscription", mapping=rule("t", omit=["v"]), enabled=True)
    link.wait()
    assert link.target.rows("TABLE t") == [(1, None)]


def test_a_new_mapping_leaves_an_archives_column_that_the_providers_new_table_lacks(link):
    link.source.run(
        "CREATE TABLE t (id int PRIMARY KEY, note text, card text); INSERT INTO t VALUES (1, 'old', 'secret')"
    )
    link.start("FOR ALL TABLES WITH (publish = 'insert')", create_tables=True, follow_schema=True)
    link.call("disable_subscription")
    link.source.run("DROP TABLE t; CREATE TABLE t (id int PRIMARY KEY, phone text, card text)")
    link.call("alter_subscription", mapping=rule("t", omit=["card"]), enabled=True)
    link.wait()
    assert link.target.rows("SELECT note, phone, card FROM t") == [("old", None, None)]


def test_a_new_rule_goes_by_names_in_a_table_that_was_just_made_again(link):
    link.source.run(TABLE, "INSERT INTO t VALUES (1, 'a')")
    link.start(create_tables=True, follow_schema=True, mapping=rule("t", set={"twice": "id * 2"}))
    link.call("disable_subscription")
    link.source.run("DROP TABLE t; CREATE TABLE t (v text, id int PRIMARY KEY); INSERT INTO t VALUES ('b', 1)")
    link.call("alter_subscription", mapping=rule("t", rename={"v": "w"}), enabled=True)
    link.wait()
    assert link.target.value("SELECT to_jsonb(t) FROM t") == {"id": 1, "w": "b", "twice": None}


def test_no_heal_removes_the_rows_that_a_table_had_when_another_was_mapped_into_it(link):
    link.source.run(TABLE, "INSERT INTO t VALUES (1)")
    link.start(create_tables=True, follow_schema=True)
    link.target.run("CREATE TABLE u (LIKE t INCLUDING ALL); INSERT INTO u VALUES (9)")
    link.call("alter_subscription", mapping=rule("t", into="public.u"))
    link.wait()
    link.source.run("ALTER TABLE t ADD n float DEFAULT random()")
    link.wait()
    assert link.target.rows("SELECT id, n IS NULL FROM u ORDER BY 1") == [(1, False), (9, True)]


@pytest.mark.parametrize("on_conflict, ids, doubts", [("error", [4], []), ("keep_local", [1, 2, 4], ["may_diverge"])])
def test_the_heal_of_a_new_rule_ends_a_doubt_only_if_it_removes_rows(link, on_conflict, ids, doubts):
    link.both(TABLE)
    link.source.run("INSERT INTO t VALUES (1), (2)")
    link.start()
    link.source.run(f"DROP TABLE t; {TABLE}")
    link.call("refresh_subscription")
    link.wait()
    link.source.run("INSERT INTO t VALUES (4)")
    link.call("alter_subscription", mapping=rule("t", omit=["v"], on_conflict=on_conflict))
    link.wait()
    assert link.target.column("SELECT id FROM t ORDER BY 1") == ids
    assert link.target.column("SELECT kind FROM inflow.health()") == doubts


def test_an_excluded_table_whose_name_has_passed_to_another_is_healed(link):
    link.both(TABLE)
    link.source.run("INSERT INTO t VALUES (1), (2)")
    link.start()
    link.call("alter_subscription", mapping='{"exclude": ["public.t"]}')
    link.source.run("ALTER TABLE t RENAME TO old", TABLE, "INSERT INTO t VALUES (1)")
    link.call("alter_subscription", mapping="{}")
    link.assert_same("t")
