"""What we ship works with no checkout at hand."""

import contextlib
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from harness import Server
from manual import follow
from support import ROOT

REAL = os.environ.get("INFLOW_REAL_PG_CONFIG", "")


def run(*command, **more):
    return subprocess.run(
        command, check=True, text=True, stdout=subprocess.PIPE, env=os.environ | {"PG_CONFIG": REAL}, **more
    ).stdout


def test_the_package_installs_and_runs_the_tutorial_with_no_checkout_and_no_rust(monkeypatch):
    if not REAL.startswith("/usr/lib/postgresql"):
        pytest.skip("the .deb is for Debian's servers")
    # Optimizing takes longer than all else here, and changes nothing that a package holds.
    monkeypatch.setenv("CARGO_PROFILE_RELEASE_OPT_LEVEL", "0")
    tarball, deb = run(ROOT / "scripts/package").splitlines()[-2:]
    assert re.search(r"lib/pg_inflow\.so.*", run("tar", "-tf", tarball)) and "Depends: postgresql-" in run(
        "dpkg-deb", "-I", deb
    )
    view = run(
        "bash", "-c", f". {ROOT}/scripts/env.sh; find_postgres; stage_postgres package; echo $stage $staged_pg_config"
    )
    stage, pg_config = view.split()
    run("dpkg-deb", "-x", deb, stage)
    monkeypatch.setenv("PATH", "/usr/bin:/bin")
    try:
        with contextlib.ExitStack() as servers:
            follow(
                "docs/tutorial.md",
                lambda: servers.enter_context(Server(pg_config, shared_preload_libraries="pg_inflow")),
            )
        assert b"crash_at_" not in next(Path(stage).rglob("pg_inflow.so")).read_bytes()
    finally:
        shutil.rmtree(stage)


@pytest.mark.parametrize("source", ["git", "package"])
def test_the_example_builds_against_the_crate_as_others_get_it(tmp_path, subscriber, source):
    example = shutil.copytree(
        ROOT / "examples/json_feed", tmp_path / "json_feed", ignore=shutil.ignore_patterns("target")
    )
    if source == "git":
        documented = re.search(r"^//! (pg_inflow = .*)", (ROOT / "src/lib.rs").read_text(), re.MULTILINE)[1]
        dependency = documented.replace("file:///usr/local/src/pg_inflow", ROOT.resolve().as_uri())
    else:
        run("cargo", "package", "--allow-dirty", "--no-verify", "--quiet", cwd=ROOT)
        run("tar", "-xf", *Path(os.environ["CARGO_TARGET_DIR"]).glob("package/pg_inflow-*.crate"), cwd=tmp_path)
        dependency = f'pg_inflow = {{ path = "{next(tmp_path.glob("pg_inflow-*"))}", default-features = false }}'
    manifest = example / "Cargo.toml"
    manifest.write_text(re.sub(r"^pg_inflow = .*", dependency, manifest.read_text(), flags=re.MULTILINE))
    options = [
        "--debug",
        "--no-default-features",
        "--features",
        f"pg{subscriber.major}",
        "--out-dir",
        tmp_path / "built",
    ]
    environment = os.environ | {"CARGO_TARGET_DIR": os.environ["DEPENDENTS_TARGET_DIR"]}
    subprocess.run(
        ["cargo", "pgrx", "package", "--pg-config", subscriber.pg_config, *options],
        cwd=example,
        env=environment,
        check=True,
    )
    assert b"json_feed_main" in next((tmp_path / "built").rglob("json_feed.so")).read_bytes()
