"""`make gpu-check`: the CUDA tests, a run that is killed and resumed, and the benchmark.

It downloads nothing. With ICAP_CHECK=cpu it rehearses at small shapes.
"""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from conftest import ROOT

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
