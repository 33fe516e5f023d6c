"""The benchmark compares like with like, and reports what it timed."""

from dataclasses import replace

import pytest
import torch
from conftest import CPU

import bench
import data
from fast_ops import linear


@pytest.mark.parametrize("work", bench.WORKS)
def test_the_benchmarks_peers_compute_what_we_do(parts, world, work):
    sides = bench.sides_of(work, replace(parts, lengths=(3, 3)), world, CPU)
    rows = world.examples if work == "recall" else data.step_pairs(world.examples)
    figures = bench.race(work, sides, [rows[:5]], CPU)  # raises if the sides disagree
    assert all(side["peak_gb"] > 0 and side["gflops"] > 0 for side in figures.values())


@pytest.mark.parametrize("rows", [3, 30])
def test_the_benchmark_counts_the_flops_of_either_kernel(rows):
    x, weight, bias = torch.ones(rows, 64, requires_grad=True), torch.ones(900, 64), torch.ones(900)
    _, _, flops = bench.profiled(lambda: linear(x, weight, bias).sum().backward(), CPU)
    assert flops == 2 * 2 * rows * 64 * 900


def test_a_speed_up_is_the_median_of_the_batches_ratios(monkeypatch):
    monkeypatch.setattr(bench, "matrix_rate", lambda _: 1e9)
    monkeypatch.setattr(bench, "seconds", lambda work, _: work().item())
    sides = {side: lambda _, batch, i=i: batch[i] for i, side in enumerate(["ours", "peer"])}
    batches = torch.tensor([[1.0, 1.0], [2.0, 3.0], [1.0, 4.0]])  # each side's seconds
    table = bench.table({"train": bench.race("train", sides, batches, CPU)})
    assert table.splitlines()[-1].replace(" ", "").startswith("|train,peer|3|1.50×|1.00–4.00|")


def test_the_benchmark_refuses_to_time_sides_that_disagree():
    sides = {"ours": lambda *_: torch.tensor(1.0), "peer": lambda *_: torch.tensor(1.01)}
    with pytest.raises(bench.UserError, match="peer gave"):
        bench.race("train", sides, [[]], CPU)
