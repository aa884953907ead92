"""PostgreSQL's own subscriber, fed from the same provider. We must give its rows and its trigger firings."""

from __future__ import annotations

from harness import eventually

from ..oracle import require_equal, rows_of
from ..plan import Feature
from ..script import Script, step
from ..world import Failure, World, action
from .tables import create_local, create_trigger


@action
def built_in(world: World) -> None:
    """It must come before the first write, so that both subscribers stream every change."""
    world.call(world.subscription("main"), "enable_subscription")
    world.catch_up()
    reference = world.subscriber.session("built_in")
    for name, pair in world.pairs.items():
        create_local(world, reference, pair.table, name)
    for trigger in world.triggers:
        create_trigger(reference, *trigger)
    connection = world.source.database.conninfo
    # With its default for streaming, the worker of 18.6 can crash at a savepoint that is rolled back.
    options = "copy_data = false, streaming = off"
    reference.run(f"CREATE SUBSCRIPTION built_in CONNECTION '{connection}' PUBLICATION pub WITH ({options})")
    world.cleanups.append(lambda: reference.run("DROP SUBSCRIPTION built_in"))

    def check() -> None:
        position = world.source.value("SELECT pg_current_wal_lsn()")
        reached = "SELECT replay_lsn >= %s FROM pg_stat_replication WHERE application_name = 'built_in'"
        try:
            eventually(lambda: world.source.value(reached, [position]), seconds=world.patience)
        except TimeoutError:
            raise Failure("built-in stopped", "the script is not one that the built-in subscriber can run") from None
        # A transaction that is tried again leaves a gap in `n`, so the firings are numbered anew.
        firings = ["(SELECT row_number() OVER (ORDER BY n), what FROM fired)"] * bool(world.triggers)
        for table in [*world.pairs, *firings]:
            require_equal(
                "unlike the built-in", table, rows_of(reference, table, "t.*"), rows_of(world.target, table, "t.*")
            )

    world.checks.append(check)


class BuiltIn(Feature):
    suits_built_in = True

    def subscribing(self) -> Script:
        return [step("built_in")] * self.plan.beside_built_in
