"""A real cluster of two worker processes, on loopback."""

import json
import os
import signal
import sys
import threading

import numpy as np
import pytest

import tilery
from tilery.cli import main
from tilery.tuning import Builder, BuilderInput, Database, Runner
from tilery.tuning.cluster import matches_target

distributed = pytest.importorskip("distributed")


def test_hardware_matches_its_model_and_the_generic_levels():
    zen3, zen4, v3, v4 = (
        tilery.Target.create(f"cpu:{n}") for n in ("znver3", "znver4", "x86-64-v3", "x86-64-v4")
    )
    assert matches_target(zen3, zen3) and matches_target(zen3, v3)
    assert not matches_target(zen3, zen4) and not matches_target(zen3, v4)
    assert not matches_target(zen4, zen3)


@pytest.fixture
def client(tmp_path):
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "local_directory": tmp_path}
    with distributed.LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster:
        with distributed.Client(cluster) as connected:
            yield connected


def split_loop(sch):
    sch.split(sch.get_loops("B")[0], [None, sch.sample_categorical(list(range(2, 16)))])


@pytest.mark.slow
@pytest.mark.parametrize("phase", ["build", "run"])
def test_tuning_survives_a_killed_worker(client, scaling, tmp_path, phase):
    with (
        Builder.create("dask", client.scheduler.address) as builder,
        Runner.create("dask", client) as runner,
    ):
        component = builder if phase == "build" else runner
        method, calls = getattr(component, phase), []

        def call_and_kill_worker(inputs):
            calls.append(len(inputs))
            if len(calls) == 3:
                victim = min(client.run(os.getpid).items())[1]
                threading.Timer(0.05, os.kill, (victim, signal.SIGKILL)).start()
            return method(inputs)

        setattr(component, phase, call_and_kill_worker)
        report = tilery.tune(
            scaling(), 300, tmp_path / "db", builder=builder, runner=runner, space=split_loop
        )
    assert len(calls) >= 3
    trials = Database(tmp_path / "db").trials()
    assert [trial.error for trial in trials] == [None] * 14 and report.trials == 14


@pytest.mark.slow
def test_artifacts_are_returned_and_mismatched_hardware_is_rejected(client, scaling, tmp_path):
    with Builder.create("dask", client) as builder, Runner.create("dask", client) as runner:
        good, bad = builder.build([BuilderInput(scaling(), "cpu"), BuilderInput(3, "cpu")])
        a, b = np.ones((2, 64), np.float32)
        tilery.load(good.artifact_path)(a, b)
        assert (b == 2).all() and "Cannot compile a int" in bad.error_msg
        other = "cpu:neoverse-v1" if tilery.Target.create("cpu").is_x86 else "cpu:znver3"
        with pytest.raises(tilery.TileryError, match=f"No worker of the cluster is a {other}"):
            tilery.tune(
                scaling(), 60, tmp_path / "db", target=other, builder=builder, runner=runner
            )


@pytest.mark.slow
def test_the_command_takes_an_address(client, scaling, tmp_path, monkeypatch, capsys):
    (tmp_path / "kernel.py").write_text(scaling(n=4).script())
    monkeypatch.chdir(tmp_path)
    line = f"tilery tune kernel.py --budget 600 --json --cluster {client.scheduler.address}"
    monkeypatch.setattr(sys, "argv", line.split())
    with pytest.raises(SystemExit) as caught:
        main()
    assert caught.value.code == 0 and json.loads(capsys.readouterr().out)["trials"]
