"""The subscription changes its publications, while together they go on holding every table."""

from __future__ import annotations

from ..plan import Feature
from ..script import Script, step
from ..world import Skip, World, action


@action
def republish(world: World, keep_old: bool = False, drop_old: bool = False, while_pending: bool = False) -> None:
    """Adds a new publication, or puts it in the place of the others. Under a pending write, the call may decline."""
    subscription, new = world.subscription("main"), world.unused_name("pub")
    if not while_pending:
        world.finish_pending()
    world.source.run(f"CREATE PUBLICATION {new} FOR ALL TABLES WITH (publish_via_partition_root)")
    (old,) = world.status(subscription, "publications")
    names = ",".join([*old * keep_old, new])
    if not (world.request(subscription, "alter_subscription", publications=f"{{{names}}}") and drop_old):
        return
    if not keep_old:
        world.source.run(f"DROP PUBLICATION {', '.join(old)}")
    elif world.provider.server.major >= 18:
        # Only from 18 does the provider go on sending with a publication that has since been dropped.
        world.finish_pending()
        world.source.run(f"DROP PUBLICATION {', '.join(old)}")
        world.call(subscription, "alter_subscription", publications=f"{{{new}}}")


@action
def rename_publication(world: World) -> None:
    """The tables are then healed with their rows kept, which rightly waits for the quarantine to be empty.

    A provider before 18 may rightly stop the stream.
    """
    if world.excuses or world.provider.server.major < 18:
        raise Skip
    subscription, new = world.subscription("main"), world.unused_name("pub")
    old, *others = world.status(subscription, "publications")[0]
    world.finish_pending()
    world.source.run(f"ALTER PUBLICATION {old} RENAME TO {new}")
    if not world.request(subscription, "alter_subscription", publications=f"{{{','.join([new, *others])}}}"):
        world.source.run(f"ALTER PUBLICATION {new} RENAME TO {old}")
    world.catch_up()


class PublicationChanges(Feature):
    share, weight = 0.2, 1.5

    def move(self) -> Script:
        if self.plan.chance(0.25):
            return [step("rename_publication")]
        shares = {"keep_old": 0.3, "drop_old": 0.5, "while_pending": 0.2}
        return [step("republish", **{name: True for name, share in shares.items() if self.plan.chance(share)})]
