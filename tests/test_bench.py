"""The benchmark compares like with like, and reports what it timed."""

import json
from dataclasses import replace
from types import SimpleNamespace

import pytest
from conftest import CPU

import data
from icap.errors import UserError
from prompter import ICap
from scripts import bench


@pytest.mark.parametrize("work", ["train", "recall", "search"])
def test_the_benchmarks_peer_computes_what_we_do(parts, world, work):
    icap = ICap(replace(parts, lengths=(3, 3)))
    steps = bench.sides(icap, bench.peer_of(icap), world.steps)[work]
    batch = (data.step_pairs(world.examples) if work == "train" else world.examples)[:5]
    ours, *others = (step(CPU, batch) for step in steps.values())
    assert others == [pytest.approx(ours, rel=1e-4) if work == "train" else ours] * len(others)


def test_a_speed_up_is_each_batchs_ratio_after_a_warm_up(monkeypatch):
    spent = []
    monkeypatch.setattr(bench, "time", SimpleNamespace(perf_counter=lambda: sum(spent)))
    steps = {side: lambda _, b, i=i: spent.append(b[i]) for i, side in enumerate(["ours", "peer"])}
    assert bench.race(steps, [[1, 1], [2, 3], [1, 4]], CPU, [])["peer"]["ratios"] == [1, 1.5, 4]


def test_the_benchmark_refuses_to_time_sides_that_disagree():
    with pytest.raises(UserError, match="peer gave"):
        bench.race({"ours": lambda *_: 1.0, "peer": lambda *_: 1.01}, [[]], CPU, [])


def test_the_benchmarks_json_has_the_documented_keys(capsys):
    bench.main("--random tiny --batch 2 --repeats 1 --device cpu --json".split())
    assert {"train_vs_peer", "train_vs_padded", "recall_vs_peer", "search_vs_peer"} < {
        *json.loads(capsys.readouterr().out)
    }
