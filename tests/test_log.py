"""The server's log tells a subscription's story."""

import re

from harness import eventually
from support import TABLE


def test_each_event_has_a_line_and_only_an_apply_error_is_an_error(link):
    server = link.target.server
    start = len(server.log_text())
    link.both(TABLE, "CREATE TYPE mood AS (word text)", "CREATE TABLE moods (m mood)")
    link.source.run("INSERT INTO t VALUES (1), (2)")
    link.target.run("ALTER TABLE t ADD CHECK (id > 0)")
    link.start()
    link.source.run("INSERT INTO moods VALUES ('(calm)')", "INSERT INTO t VALUES (-1)")
    link.call("skip_transaction", link.until("error_lsn"))
    link.wait()
    link.call("alter_subscription", on_error="quarantine")
    link.source.run("INSERT INTO t VALUES (-2)", "DELETE FROM t WHERE id < 0")
    link.until("quarantined = 2")
    link.call("resync_table", "t")
    link.wait(allow_quarantined=True)
    link.call("restart_subscription")
    link.wait()
    link.call("disable_subscription")

    ours = f'subscription "{link.name}"'
    story = [
        f"LOG:  {ours} has started its apply worker",
        f'LOG:  {ours} has made slot "{link.name}" at ',
        f'LOG:  {ours} has started to copy table "public.t"',
        f'LOG:  {ours} has copied 2 rows of table "public.t"',
        f"LOG:  {ours} streams from slot .* in binary",
        f"LOG:  {ours} connects again, because a table needs the text format",
        f"LOG:  {ours} applies the transactions from .* again",
        f"ERROR:  {ours}, table public.t, transaction at .*: new row .* violates check",
        f"LOG:  {ours} skipped the transaction at ",
        f"WARNING:  {ours} set aside the transaction at .*: new row",
        f"LOG:  {ours} set aside the transaction at .* behind entry",
        f'LOG:  {ours} will copy table "public.t" again',
        f"LOG:  {ours} starts over",
        "LOG:  pg_inflow worker stops, as it was asked to",
    ]
    eventually(lambda: re.search("(?s:.*?)".join(story), server.log_text()[start:]), "the story is told", 10)
    assert "FATAL" not in server.log_text()[start:]
