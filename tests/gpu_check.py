"""`make gpu-check`: the CUDA tests, a run that is killed and resumed, the benchmark and a profile.

It downloads nothing. With ICAP_CHECK=cpu it rehearses at small shapes.
"""

import json
import os
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from conftest import ROOT

import data
import train
from icap import corpora, devices
from prompter import ICap
from scripts import bench

DEVICE = os.environ.get("ICAP_CHECK", "cuda")
SECONDS = 300  # A part that takes longer has failed.
RESULTS = {"torch": str(torch.__version__), "device": "cpu"}
RESULTS["shape"] = "tiny --batch 4 --repeats 1"
if DEVICE == "cuda":
    if not torch.cuda.is_available():
        pytest.exit(f"torch {torch.__version__} sees no GPU. See TORCH in the README.")
    # The paper's shapes need a large card. A smaller one, such as a T4, gets bart-base's.
    card = torch.cuda.get_device_properties(0)
    shape = "large --batch 32 --repeats 9" if card.total_memory > 39e9 else "base --batch 8"
    RESULTS |= {"device": card.name, "shape": shape}


@pytest.fixture
def noted(request):
    """What a test puts here goes into gpu-check.json, whether the test passes or not."""
    RESULTS[request.node.name.removeprefix("test_")] = own = {}
    yield own
    Path("gpu-check.json").write_text(json.dumps(RESULTS, indent=1) + "\n", encoding="utf-8")


def python(*words):
    command = [sys.executable, *words]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=SECONDS)
    assert not done.returncode, (done.stdout + done.stderr)[-3000:]
    return done.stdout


def test_device(noted):
    noted["output"] = python("-m", "pytest", "-q", "tests/test_devices.py", "-m", "", "-k", DEVICE)


def test_world(noted, tmp_path):
    small = "--width 16 --heads 2 --layers 1 --max-examples 7 --max-steps 30" * (DEVICE == "cpu")
    command = ["train.py", "--device", DEVICE, "--out", tmp_path, *small.split()]
    checkpoint, deadline = tmp_path / "checkpoints/enhance.pt", time.monotonic() + SECONDS
    with subprocess.Popen([sys.executable, *command, "--checkpoint-seconds=0"], cwd=ROOT) as first:
        while not checkpoint.exists() and first.poll() is None and time.monotonic() < deadline:
            time.sleep(0.01)
        first.kill()
    noted["resumed_from_step"] = torch.load(checkpoint, map_location="cpu")["step"]
    noted |= json.loads(python(*command, "--json"))
    assert small or noted["rows"]["icap"]["evi_r_star"] >= 70  # No prompt gets about 38.


@pytest.mark.parametrize("flags", ["", "--compile"], ids=["eager", "compiled"])
def test_benchmark(noted, flags):
    command = f"-m scripts.bench --json --device {DEVICE} --random {RESULTS['shape']} {flags}"
    noted |= json.loads(python(*command.split()))
    assert noted["train_vs_peer"] > 0


@pytest.mark.skipif(DEVICE != "cuda", reason="needs a CUDA GPU")
def test_profile(noted):
    """Measure the share of iCAP's training step in which the GPU is busy."""
    shape, _, size, *_ = RESULTS["shape"].split()
    machine, world = devices.Machine.on("cuda"), corpora.load_dataset("world")
    icap = ICap(replace(bench._parts(shape, world), lengths=bench.AUTHORS_PROMPTS)).cuda()
    optimizer = train.build_optimizer(icap, lr=0.0)
    scaler = torch.GradScaler(enabled=machine.dtype == torch.float16)
    pairs = data.step_pairs(world.splits["train"])
    batches = [batch for _, batch, _ in data.epochs(pairs, int(size), "profile", 0, 20)]

    def milliseconds_per_step():
        began = time.perf_counter()
        for batch in batches:
            train.backward(icap, icap, batch, machine, scaler)
            train.update(icap, optimizer, scaler)
        torch.cuda.synchronize()
        return 1000 * (time.perf_counter() - began) / len(batches)

    with devices.held_in(machine.dtype, icap.frozen_matrices()):
        milliseconds_per_step()  # This only warms up.
        noted["step_ms"] = milliseconds_per_step()  # The profiler would slow the CPU down.
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            milliseconds_per_step()
    kernels = [event for event in profile.events() if event.device_type.name == "CUDA"]
    noted["kernels"] = len(kernels) / len(batches)
    noted["busy_ms"] = sum(kernel.device_time for kernel in kernels) / 1000 / len(batches)
    noted["busy_share"] = noted["busy_ms"] / noted["step_ms"]
    assert 0 < noted["busy_share"] < 1.1
