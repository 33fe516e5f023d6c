"""`make gpu-check`: the CUDA tests, a run that is killed and resumed, and the benchmark.

It downloads nothing, goes on past a part that fails, and writes one file of results.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

import torch

ROOT = Path(__file__).parent.parent
SECONDS = 300  # A part that takes longer has failed.


def python(*words: str) -> str:
    run = partial(subprocess.run, cwd=ROOT, capture_output=True, text=True, timeout=SECONDS)
    if (done := run([sys.executable, *words])).returncode:
        raise RuntimeError((done.stdout + done.stderr)[-3000:])
    return done.stdout


def world(device: str) -> dict[str, Any]:
    small = "--width 16 --heads 2 --layers 1 --max-examples 7 --max-steps 30" * (device == "cpu")
    with tempfile.TemporaryDirectory() as folder:
        command = ["train.py", "--device", device, "--out", folder, *small.split()]
        checkpoint, deadline = Path(folder, "checkpoints", "enhance.pt"), time.monotonic() + SECONDS
        eager = [sys.executable, *command, "--checkpoint-seconds", "0"]
        with subprocess.Popen(eager, cwd=ROOT) as first:
            while not checkpoint.exists() and first.poll() is None and time.monotonic() < deadline:
                time.sleep(0.01)
            first.kill()
        step = torch.load(checkpoint, map_location="cpu")["step"]
        scores = json.loads(python(*command, "--json"))
    if not small and scores["rows"]["icap"]["evi_r_star"] < 70:  # No prompt gets about 38.
        raise RuntimeError(f"iCAP has not learnt: {scores['rows']}")
    return {"resumed_from_step": step, **scores}


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu rehearses")
    parser.add_argument("--out", type=Path, default=Path("gpu-check.json"))
    args, name, shape = parser.parse_args(argv), "cpu", "tiny --batch 4 --prompts 2 --repeats 1"
    if args.device == "cuda":
        if not torch.cuda.is_available():
            sys.exit(f"error: torch {torch.__version__} sees no GPU. See TORCH in the README.")
        # The paper's shapes need a large card. A smaller one, such as a T4, gets bart-base's.
        name, large = (card := torch.cuda.get_device_properties(0)).name, card.total_memory > 39e9
        shape = "large --batch 32 --repeats 9" if large else "base --batch 8"
    bench = f"-m scripts.bench --json --device {args.device} --random {shape}".split()
    tests = ["-m", "pytest", "-q", "tests/test_devices.py", "-m", "", "-k", args.device]
    parts: dict[str, Any] = {
        "tests": partial(python, *tests),
        "world": partial(world, args.device),
        "benchmark": lambda: json.loads(python(*bench)),
        "compiled": lambda: json.loads(python(*bench, "--compile", "--work", "train")),
    }
    results: dict[str, Any] = {"device": name, "torch": str(torch.__version__), "shape": shape}
    for name, part in parts.items():
        began = time.monotonic()
        try:
            results[name] = {"result": part()}
        except (RuntimeError, ValueError, OSError, subprocess.TimeoutExpired) as error:
            results[name] = {"error": str(error)}
        results[name]["seconds"] = seconds = round(time.monotonic() - began)
        print(f"{name}: {'FAILED' if 'error' in results[name] else 'passed'} in {seconds} s")
        args.out.write_text(json.dumps(results, indent=1) + "\n", encoding="utf-8")
    sys.exit(any("error" in results[name] for name in parts))


if __name__ == "__main__":
    main()
