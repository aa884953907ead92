"""Builds one backlog, and lets each engine drain it from its own copy of the slot."""

from __future__ import annotations

from typing import Self

from harness import Database, Server

from .measure import Cost, median_cost, until
from .network import conninfo
from .workloads import Workload

OURS, OURS_WITH_OPTION, TEXT, BINARY = "pg_inflow", "pg_inflow with an option", "built-in, text", "built-in, binary"

COPY_SLOT = "SELECT pg_copy_logical_replication_slot(current_database(), 'run')"
HAND_WRITTEN_INBOX = """
    CREATE TABLE events (
        id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY, table_name text, operation text, old_data jsonb,
        new_data jsonb, created_at timestamptz DEFAULT clock_timestamp());
    CREATE FUNCTION log_event() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
        INSERT INTO public.events (table_name, operation, old_data, new_data)
        VALUES (TG_TABLE_NAME, TG_OP, to_jsonb(OLD), to_jsonb(NEW));
        RETURN NULL; END $$;
    CREATE TRIGGER log_event AFTER INSERT OR UPDATE OR DELETE ON t FOR EACH ROW EXECUTE FUNCTION log_event();
    ALTER TABLE t ENABLE ALWAYS TRIGGER log_event"""


class Backlog:
    def __init__(self, provider: Server, subscriber: Server, workload: Workload) -> None:
        self.workload, self.subscriber = workload, subscriber
        self.source, self.template = provider.new_database(), subscriber.new_database()
        for database in (self.source, self.template):
            database.run(*workload.schema.split("\n") if len(workload.schema) > 100_000 else [workload.schema])
            database.run(workload.initial or "SELECT", "CREATE TABLE finished (id int PRIMARY KEY)", "VACUUM ANALYZE")
        self.template.run(workload.local or "SELECT")
        self.source.run(f"CREATE PUBLICATION pub FOR ALL TABLES {workload.publish}", "CHECKPOINT")
        self.source.run("SELECT pg_create_logical_replication_slot(current_database(), 'pgoutput')")

    def fill(self) -> Self:
        # A plan that was made while a table was empty would go on reading all of it.
        self.source.run(
            "SET synchronous_commit = off; SET enable_seqscan = off", self.workload.backlog, "RESET synchronous_commit"
        )
        self.source.run("INSERT INTO finished VALUES (1)")
        self.source.run("VACUUM ANALYZE", "CHECKPOINT")
        self.digests = [self.source.digest(table) for table in self.workload.tables]
        return self

    def close(self) -> None:
        self.source.run("SELECT pg_drop_replication_slot(current_database())")
        self.source.drop()
        self.template.drop()

    def drain(self, engine: str) -> Cost:
        workload, target = self.workload, self.subscriber.new_database(f"TEMPLATE {self.template.name}")
        if not workload.copies:
            self.source.run(COPY_SLOT)
        cost, events = self.with_ours(target, engine) if engine.startswith(OURS) else self.with_built_in(target, engine)
        target.run(workload.undo or "SELECT")
        assert [target.digest(table) for table in workload.tables] == self.digests, f"{engine} has other rows"
        assert not workload.logged or target.value(f"SELECT count(*) FROM {events}") == workload.changes
        target.run("SELECT inflow.drop_subscription('run')" if engine.startswith(OURS) else "DROP SUBSCRIPTION run")
        self.source.until("SELECT count(*) = 1 FROM pg_replication_slots WHERE database = current_database()")
        target.drop()
        return cost

    def timed(self, target: Database, create: str, enable: str, copied: str) -> Cost:
        """A copy is timed from the subscription's creation, and a catch-up from its start."""
        if not self.workload.copies:
            target.run(create)
        target.run("CHECKPOINT")
        if self.workload.is_cold:
            self.subscriber.restart_cold()
        return (
            until(target, create, copied)
            if self.workload.copies
            else until(target, enable, "SELECT EXISTS (TABLE finished)")
        )

    def with_ours(self, target: Database, engine: str) -> tuple[Cost, str]:
        workload = self.workload
        target.run("CREATE EXTENSION pg_inflow", "SELECT inflow.enable_inbox('t')" if workload.logged else "SELECT")
        options = [] if workload.copies else ["create_slot => false", "copy_data => false", "enabled => false"]
        options += ["synchronous_commit => 'on'"] * workload.durable + [workload.also_with] * (engine != OURS)
        options += filter(None, [workload.options])
        if engine != OURS and workload.local_with:
            target.run(workload.local_with)
        if workload.refusing:
            target.run(f"ALTER TABLE t ADD CONSTRAINT refusing CHECK ({workload.refusing})")
        arguments = ", ".join([f"'run', '{conninfo(self.source)}', '{{pub}}'", *options])
        create = f"SELECT inflow.create_subscription({arguments})"
        copied = "SELECT bool_and(state = 'ready') FROM inflow.subscription_table"
        cost = self.timed(target, create, "SELECT inflow.enable_subscription('run')", copied)
        if workload.refusing:
            target.run("ALTER TABLE t DROP CONSTRAINT refusing")
            assert target.value("SELECT inflow.replay_quarantined('run')") == 1
        return cost, "inflow.event_inbox"

    def with_built_in(self, target: Database, engine: str) -> tuple[Cost, str]:
        workload = self.workload
        target.run(HAND_WRITTEN_INBOX if workload.logged else "SELECT")
        options = [] if workload.copies else ["create_slot = false", "copy_data = false", "enabled = false"]
        options += [f"binary = {engine == BINARY}", *["synchronous_commit = on"] * workload.durable]
        create = (
            f"CREATE SUBSCRIPTION run CONNECTION '{conninfo(self.source)}' PUBLICATION pub WITH ({', '.join(options)})"
        )
        copied = "SELECT bool_and(srsubstate IN ('s', 'r')) FROM pg_subscription_rel"
        return self.timed(target, create, "ALTER SUBSCRIPTION run ENABLE", copied), "events"


def in_turns(runs: list[tuple[Backlog, str]], rounds: int) -> list[Cost]:
    """The median cost of each backlog and engine. Turns let a change in the machine's speed strike all alike."""
    turns = [[backlog.drain(engine) for backlog, engine in runs] for _ in range(rounds)]
    return [median_cost(list(costs)) for costs in zip(*turns, strict=True)]


def run(provider: Server, subscriber: Server, workload: Workload, engines: list[str], rounds: int) -> dict[str, Cost]:
    def track_commit_times(setting: str) -> None:
        if workload.tracks_commit_times:
            subscriber.configure(track_commit_timestamp=setting)
            subscriber.restart()

    track_commit_times("on")
    backlog = Backlog(provider, subscriber, workload).fill()
    costs = in_turns([(backlog, engine) for engine in engines], rounds)
    backlog.close()
    track_commit_times("off")
    return dict(zip(engines, costs, strict=True))


def ours_for_each(provider: Server, subscriber: Server, workloads: list[Workload], rounds: int) -> list[Cost]:
    # A slot reads all the WAL since its start, so each backlog is filled before the next is begun.
    backlogs = [Backlog(provider, subscriber, workload).fill() for workload in workloads]
    costs = in_turns([(backlog, OURS) for backlog in backlogs], rounds)
    for backlog in backlogs:
        backlog.close()
    return costs


def with_pglogical(settings: dict[str, str], workload: Workload) -> Cost:
    """On servers of its own, because its supervisor keeps DROP DATABASE waiting."""
    settings = settings | {"shared_preload_libraries": "pglogical"}
    with Server(None, None, **settings) as provider, Server(None, None, **settings) as subscriber:
        return drain_with_pglogical(provider, subscriber, workload)


def drain_with_pglogical(provider: Server, subscriber: Server, workload: Workload) -> Cost:
    """It cannot start from a copy of a slot, so it gets a backlog of its own, made while it is disabled."""
    # Newer minor releases use only the plugins that this setting lists.
    if provider.database("postgres").value("SELECT current_setting('output_plugin_libraries', true)"):
        provider.reload(output_plugin_libraries="pgoutput, pglogical_output")
    backlog = Backlog(provider, subscriber, workload)
    source, target = backlog.source, backlog.template
    source.run("DROP PUBLICATION pub")
    for node in (source, target):
        node.run("CREATE EXTENSION pglogical", f"SELECT pglogical.create_node('{node.name}', '{node.conninfo}')")
    source.run(
        """SELECT pglogical.replication_set_add_table(CASE WHEN relhasindex THEN 'default' ELSE 'default_insert_only' END, oid)
           FROM pg_class WHERE relkind = 'r' AND relnamespace = 'public'::regnamespace"""
    )
    target.run(f"SELECT pglogical.create_subscription('run', '{source.conninfo}', synchronize_data => false)")
    target.until("SELECT status = 'replicating' FROM pglogical.show_subscription_status()")
    target.run("SELECT pglogical.alter_subscription_disable('run', true)")
    backlog.fill()
    cost = until(target, "SELECT pglogical.alter_subscription_enable('run', true)", "SELECT EXISTS (TABLE finished)")
    assert [target.digest(table) for table in workload.tables] == backlog.digests, "pglogical has other rows"
    return cost
