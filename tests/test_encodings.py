"""Text that has no Unicode equivalent, which old databases are full of, stays as it is on every path."""

import pytest

# For each encoding, bytes that it takes and UTF-8 has no character for. The second of SQL_ASCII's is valid UTF-8.
ODD = {"SQL_ASCII": rb"\xe9 \xf4\x8f\xbf\xa9", "WIN1252": rb"\xc3\x81", "EUC_JP": rb"\xa9\xa1\xa4\xa2"}
TABLE = "CREATE TABLE t (k text PRIMARY KEY, v text)"


def created_in(encoding):
    return f"TEMPLATE template0 ENCODING {encoding}"


def rows(encoding, first, last):
    odd = f"E'{ODD[encoding].decode()}'"
    return f"INSERT INTO t SELECT {odd} || i, i || {odd} FROM generate_series({first}, {last}) i"


@pytest.mark.parametrize("encoding", ODD)
@pytest.mark.parametrize("mapping", ["{}", '{"tables": {"public.t": {"set": {"v": "v || \'\'"}}}}'])
def test_conflicts_repairs_and_heals_keep_the_bytes(new_link, encoding, mapping):
    link = new_link(created_in(encoding), created_in(encoding))
    link.both(TABLE)
    link.source.run(rows(encoding, 1, 5))
    link.start(follow_schema=True, on_conflict="apply_remote", mapping=mapping)
    link.target.run(rows(encoding, 6, 6))
    link.source.run(rows(encoding, 6, 7))
    link.assert_same("t")
    assert link.status("conflicts") == 1

    link.target.run("DELETE FROM t WHERE k LIKE '%1'", rows(encoding, 8, 8))
    link.target.run(f"SELECT FROM ({link.statement('verify', 't', repair=True)}) AS findings")
    link.assert_same("t")
    link.source.run("ALTER TABLE t ADD r float DEFAULT random()", rows(encoding, 9, 9))
    link.assert_same("t")


@pytest.mark.parametrize("theirs, ours", [("SQL_ASCII", "WIN1252"), ("WIN1252", "SQL_ASCII")])
def test_beside_sql_ascii_verify_compares_the_bytes(new_link, theirs, ours):
    link = new_link(created_in(theirs), created_in(ours))
    link.both(TABLE)
    link.source.run(rows("WIN1252", 1, 2), r"INSERT INTO t VALUES ('k', E'\xc3\xa9')")
    link.start()
    different = link.statement("verify", "t", repair=True).replace("*", "different")
    assert link.target.value(different) == 0
    link.target.run(r"UPDATE t SET v = E'\xe9'")
    assert link.target.value(different) == 3
    link.assert_same("t")


@pytest.mark.parametrize("encoding", ODD)
def test_a_migration_keeps_them_in_rows_names_and_definitions(own_link, encoding):
    link = own_link(subscriber={"inflow.copy_range_size": "8kB"})
    link = type(link)(*(side.server.new_database(created_in(encoding)) for side in (link.source, link.target)))
    odd = f"E'{ODD[encoding].decode()}'"
    define = f"""DO $$ BEGIN EXECUTE format('CREATE TYPE %1$I AS ENUM (%2$L);
        ALTER TABLE t ADD %1$I %1$I DEFAULT %2$L; COMMENT ON COLUMN t.%1$I IS %2$L;
        CREATE FUNCTION %1$I() RETURNS text LANGUAGE sql AS %3$L', {odd} || '{{}}', {odd}, 'SELECT ' || quote_literal({odd})); END $$"""
    link.source.run(TABLE, define.format("before"), rows(encoding, 1, 2000), "ANALYZE")
    link.call("migrate", link.source.conninfo)
    link.wait()
    link.source.run(define.format("meanwhile"), rows(encoding, 0, 0))
    link.wait()
    link.call("cut_over")
    definitions = """(SELECT attname::text, col_description(attrelid, attnum) FROM pg_attribute WHERE attrelid = 't'::regclass
        UNION ALL SELECT proname, prosrc FROM pg_proc WHERE pronamespace = 'public'::regnamespace
        UNION ALL SELECT enumlabel, NULL FROM pg_enum)"""
    for source in ("t", definitions):
        assert link.source.digest(source) == link.target.digest(source)
