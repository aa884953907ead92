"""A few generated situations, and the proof that the generator's oracle can fail. `make soak` runs many more."""

import re

import pytest

from generator import FEATURES, MIGRATION_FEATURES, MOVE_FEATURES, SUITES, Lab, draw, parse, play, render, shrink
from generator.world import ACTIONS
from support import ROOT

START = "table('t0') \n subscribe() \n write('INSERT INTO t0 VALUES (1, 1)') \n wait() \n"


@pytest.fixture(scope="module")
def lab():
    with Lab() as lab:
        yield lab


@pytest.fixture
def meddling(monkeypatch):
    """Steps that break something behind the oracle's back."""
    monkeypatch.setitem(ACTIONS, "here", lambda world, statement: world.target.run(statement))
    monkeypatch.setitem(ACTIONS, "there", lambda world, statement: world.source.run(statement))


@pytest.mark.parametrize("seed", range(24))
def test_a_situation_ends_with_the_providers_rows_or_an_error_that_it_accounts_for(lab, seed):
    script = draw(seed, FEATURES)
    outcome = play(lab, script)
    assert outcome.failure is None, f"{outcome.detail}\n{render(script)}"


@pytest.mark.parametrize("seed", range(8))
def test_migrations_end_with_the_providers_rows_here_and_at_a_consumer(lab, seed):
    script = draw(seed, MIGRATION_FEATURES)
    outcome = play(lab, script)
    assert (outcome.failure, outcome.excuse) == (None, None), f"{outcome.detail}\n{render(script)}"


@pytest.mark.parametrize("seed", range(3))
def test_a_move_ends_with_the_same_rows_and_the_same_dump(lab, seed):
    script = draw(seed, MOVE_FEATURES)
    outcome = play(lab, script)
    assert outcome.failure is None, f"{outcome.detail}\n{render(script)}"


@pytest.mark.parametrize("seed", range(6))
def test_mapped_providers_end_with_the_rows_of_the_same_mapping_in_plain_sql(lab, seed):
    script = draw(seed, SUITES["mappings"])
    outcome = play(lab, script)
    assert outcome.failure is None, f"{outcome.detail}\n{render(script)}"


@pytest.mark.parametrize(
    "statement, failure",
    [("UPDATE orders SET name = 'x'", "wrong rows"), ("DO $$ BEGIN RAISE LOG 'SECRET'; END $$", "unmasked")],
)
def test_the_oracle_of_mappings_notices(lab, meddling, statement, failure):
    script = f"choose_mapping(computed={{'name': 'upper(name)'}}) \n add_shard('main') \n wait() \n here({statement!r})"
    assert play(lab, parse(script)).failure in (failure, "wrong verify")


@pytest.mark.parametrize(
    "steps, failure",
    [
        ("here('DELETE FROM two')", "wrong rows"),
        ("here('ALTER TABLE one DROP CONSTRAINT one_pkey')", "wrong key"),
        ("there('DELETE FROM one') \n wait() \n here('DELETE FROM inflow.event_inbox')", "wrong events"),
    ],
)
def test_the_oracle_of_migrations_notices(lab, meddling, steps, failure):
    assert play(lab, parse("follow() \n watch('one') \n" + steps)).failure == failure


def test_the_manuals_script_runs(lab):
    (text,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/contributing.md").read_text(), re.DOTALL)
    outcome = play(lab, parse(text))
    assert (outcome.failure, outcome.excuse) == (None, None), outcome.detail


def test_scripts_read_back_as_they_were_drawn_and_use_every_action():
    seeds = [(seed, features) for seed in range(300) for features in SUITES.values()]
    scripts = [draw(*seed) for seed in seeds]
    assert [parse(render(draw(*seed))) for seed in seeds] == scripts
    assert {step.action for script in scripts for step in script} == set(ACTIONS)


@pytest.mark.parametrize(
    "steps, failure",
    [
        ("here('UPDATE t0 SET code = 2')", "wrong rows"),
        ("here('INSERT INTO t0 VALUES (2)') \n write('INSERT INTO t0 VALUES (2)')", "needless error 23505"),
        ("here(\"BEGIN; LOCK t0 IN SHARE MODE; PREPARE TRANSACTION 'x'\") \n write('DELETE FROM t0')", "stall"),
        ("there(\"SELECT pg_create_physical_replication_slot('forgotten')\")", "left behind"),
        ("here(\"DO $$ BEGIN RAISE LOG 'a leak'; END $$\")", "alarm"),
        ("here(\"UPDATE pg_class SET relfrozenxid = xid(pg_current_xact_id()) WHERE relname = 't0'\")", "corruption"),
    ],
)
def test_the_oracle_notices(lab, meddling, steps, failure):
    assert play(lab, parse(START + steps), patience=2).failure == failure


def test_shrinking_keeps_only_what_the_failure_needs():
    def fails(script):
        text = render(script)
        return all(part in text for part in ("key='full'", "DELETE", "crash"))

    script = parse(
        """table('t0', key='full', reordered=True)
        table('t1')
        subscribe(streaming=True)
        write('INSERT', 'DELETE', 'UPDATE', end='prepare')
        wait()
        crash('provider')"""
    )
    assert render(shrink(script, fails, 60)) == "table('t0', key='full')\nwrite('DELETE')\ncrash('provider')\n"
