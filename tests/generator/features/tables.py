"""Tables that differ between the sides, and local triggers on them."""

from __future__ import annotations

from typing import Any

from ..lab import Session
from ..plan import Feature, Plan
from ..schema import OTHER_SOURCE, VALUES, WITHOUT_EXACT_EQUALITY, Table
from ..script import Script, step
from ..world import Excuse, Pair, Skip, World, action

# A group that touches more than 32 tables is applied table by table.
MANY_TABLES = 36
# Cardinality violation, or the ways to say that a table's definition will not do.
AMBIGUOUS_KEY = ("21000", "55000", "42P10")
# It records what it was given, and what it could see of another table, so that a change of order shows.
SPY = """
    CREATE TABLE IF NOT EXISTS fired (n serial, what text);
    CREATE OR REPLACE FUNCTION spy() RETURNS trigger LANGUAGE plpgsql AS $$ DECLARE seen text; BEGIN
        EXECUTE format('SELECT count(*) || '':'' || coalesce(sum(hashtext(t::text)), 0) FROM %s AS t WHERE id < 100',
            TG_ARGV[0]::oid::regclass) INTO seen;
        INSERT INTO public.fired (what)
        VALUES (concat_ws(' ', TG_NAME, TG_TABLE_NAME, TG_OP, md5(OLD::text), md5(NEW::text), seen));
        RETURN coalesce(NEW, OLD); END $$"""


def create_local(world: World, session: Session, table: Table, name: str) -> int:
    session.run(table.definition("local", name, world.unused_name("identity")))
    return int(session.value("SELECT %s::regclass::oid", [name]))


@action
def table(world: World, name: str, **choices: Any) -> None:
    table = Table(name, **choices)
    pair = world.pairs[name] = Pair(table, name)
    world.source.run(table.definition("provider", name, world.unused_name("identity")))
    if table.local_key != "created":
        pair.oid = create_local(world, world.target, table, name)
    if table.local_key == "wider":
        pair.kept_rows = 3
        world.target.run(
            f"INSERT INTO {name} (source, id, code) SELECT 'other', i, {OTHER_SOURCE} FROM generate_series(1, 3) i"
        )
        world.excuses[f"a wider local key on {name}"] = Excuse(AMBIGUOUS_KEY, about=[pair])


def create_trigger(session: Session, relation: str, events: str, reads: str) -> None:
    name = "_".join(events.lower().split()[:2])
    oid = session.value("SELECT %s::regclass::oid", [reads])
    session.run(
        f"""{SPY}; CREATE TRIGGER {name} {events} ON {relation} FOR EACH ROW EXECUTE FUNCTION spy({oid});
        ALTER TABLE {relation} ENABLE ALWAYS TRIGGER {name}"""
    )


@action
def trigger(world: World, name: str, events: str, reads: str = "", one_partition: bool = False) -> None:
    pair, other = world.pair(name), world.pair(reads or name)
    if pair.oid is None or other.oid is None:
        raise Skip
    relation = f"{name}_low" if one_partition and pair.table.local_split else name
    world.triggers.append((relation, events, reads or name))
    create_trigger(world.target, *world.triggers[-1])


class Tables(Feature):
    suits_built_in = True

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        plan.tables += [self.draw(f"t{n}") for n in range(self.rng.choice([1, 2, 2, 3]))]
        if plan.chance(0.03):
            plan.tables += [Table(f"t{n}") for n in range(len(plan.tables), MANY_TABLES)]

    def draw(self, name: str) -> Table:
        rng, chance, alike = self.rng, self.plan.chance, self.plan.beside_built_in
        table = Table(name, reordered=chance(0.4))
        keys = ["primary"] * 4 + ["composite", "index", "full", "full", "keyless", "none"]
        table.key = rng.choice(keys + ["deferrable"] * (not alike))
        by_whole_row = table.key in ("full", "keyless")
        types = [type for type in VALUES if not (alike and by_whole_row and type in WITHOUT_EXACT_EQUALITY)]
        table.types = tuple(rng.choices(types + ["text"] * 3, k=rng.randrange(1, 4)))
        if not alike and chance(0.8 if table.key == "none" else 0.4):
            # A deferrable key lets the provider's rows share an `id` for a moment, which an immediate one would refuse.
            immediate = ["primary"] * (8 if table.key == "none" else 3) + ["wider"]
            table.local_key = rng.choice(["none", "deferrable"] + immediate * (table.key != "deferrable"))
        elif not alike and table.key == "primary" and chance(0.15):
            return Table(name, table.types, local_key="created")

        # A partitioned table can have no unique index that lacks `id`, and cannot pass an identity index on.
        if table.local_key != "wider" and table.key != "keyless" and chance(0.35):
            table.unique = "deferrable" if not alike and chance(0.25) else "immediate"
        elif table.key != "index" and not (alike and by_whole_row):
            table.split, table.local_split = (rng.randrange(3, 20) * chance(0.3) for _ in range(2))
        # From 18, a published table whose identity is the whole row cannot have a generated column.
        if table.key == "primary" and table.local_key == "same" and chance(0.3):
            table.generated = rng.choice(["local", "both"])
        table.extra_column = chance(0.25) and not (alike and by_whole_row)
        table.bigint_code = chance(0.1)
        if chance(0.5):
            sortable = table.types[0] not in ("text", "json", "point")
            table.indexed = rng.choice(["(code)", "(id)", "USING hash (id)", *["(c0)", "(c0 DESC, id)"] * sortable])
        return table

    def before_subscribing(self) -> Script:
        return [step("table", table.name, **table.choices()) for table in self.plan.tables]


class Triggers(Feature):
    share, suits_built_in = 0.35, True

    def before_subscribing(self) -> Script:
        kinds = ["BEFORE INSERT OR UPDATE OR DELETE", "AFTER INSERT OR UPDATE OR DELETE", "AFTER UPDATE OF code"]
        script = []
        for events in self.rng.sample(kinds, self.rng.randrange(1, 3)):
            table, other = self.rng.choices(self.plan.tables, k=2)
            options = {"one_partition": True} if table.local_split and self.plan.chance(0.6) else {}
            script.append(step("trigger", table.name, events, reads=other.name, **options))
        return script
