"""Looks for corruption with PostgreSQL's amcheck, because a wrong index entry changes no row that a test reads."""

from __future__ import annotations

from psycopg import errors, sql

from .server import Database, Server, eventually

# The objects that initdb makes have lower OIDs.
FIRST_USER_OID = 16384

# The checks take only a reader's lock, so no other lock is in their way.
BLOCKING_PREPARED = """
    SELECT DISTINCT p.gid FROM pg_prepared_xacts AS p
    JOIN pg_locks AS own ON own.transactionid = p.transaction AND own.pid IS NULL
    JOIN pg_locks AS held ON held.virtualtransaction = own.virtualtransaction AND held.mode = 'AccessExclusiveLock'
    WHERE p.database = current_database()"""
# A test may have left defaults, event triggers or a synchronous standby that would refuse or delay our statements.
SESSION = """
    SET default_transaction_read_only = off; SET session_replication_role = replica; SET synchronous_commit = local;
    SET statement_timeout = 0; SET lock_timeout = '30s'"""
HEAPS = f"""
    SELECT format('%s, block %s, item %s: %s', c.oid::regclass, blkno, offnum, msg)
    FROM (SELECT oid FROM pg_class WHERE oid >= {FIRST_USER_OID} AND relkind IN ('r', 'm', 't')
          AND relpersistence <> 't' OFFSET 0) AS c, amcheck.verify_heapam(c.oid, check_toast => true)"""
# Each check clears a megabyte for its filter, so the indexes of tables that never had a row are left out.
INDEXES = f"""
    SELECT amcheck.bt_index_check(indexrelid, heapallindexed => true {{}})
    FROM (SELECT indexrelid, indrelid FROM pg_index JOIN pg_class AS c ON c.oid = indexrelid
          WHERE c.oid >= {FIRST_USER_OID} AND relkind = 'i' AND relpersistence <> 't' AND indisvalid
              AND relam = (SELECT oid FROM pg_am WHERE amname = 'btree') OFFSET 0) AS i
    WHERE pg_relation_size(indrelid) > 0"""


class Corruption(AssertionError):
    pass


def check_database(database: Database) -> None:
    """Checks every table and B-tree index but PostgreSQL's own. It rolls back prepared transactions that lock one."""
    with database.connect() as session:
        session.execute(SESSION)
        for (gid,) in session.execute(BLOCKING_PREPARED).fetchall():
            session.execute(sql.SQL("ROLLBACK PREPARED {}").format(gid))
        with session.transaction(force_rollback=True):
            session.execute("CREATE SCHEMA amcheck; CREATE EXTENSION amcheck SCHEMA amcheck")
            if damage := session.execute(HEAPS).fetchall():
                raise Corruption(f"in database {database.name}: {damage[0][0]}")
            try:
                session.execute(INDEXES.format(", checkunique => true" if database.server.major >= 17 else ""))
            except (errors.DataCorrupted, errors.IndexCorrupted) as error:
                raise Corruption(f"in database {database.name}: {error}") from None


def check_server(server: Server) -> None:
    """Checks the databases of a server that is no longer needed. It starts and promotes the server if it must."""
    if not (server.data / "postmaster.pid").exists():
        server.start()
    admin = server.database("postgres")
    if eventually(lambda: admin.rows("SELECT pg_is_in_recovery()"))[0][0]:
        admin.run("SELECT pg_promote()")
    for name in admin.column("SELECT datname FROM pg_database WHERE datallowconn AND datname <> 'template1'"):
        database = server.database(name)
        if database.value(f"SELECT EXISTS (SELECT FROM pg_class WHERE oid >= {FIRST_USER_OID})"):
            check_database(database)
