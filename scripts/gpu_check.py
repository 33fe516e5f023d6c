"""`make gpu-check`: the CUDA tests, a run that is killed and resumed, and the benchmark.

It downloads nothing, goes on past a part that fails, and writes one file of results.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

ROOT = Path(__file__).parent.parent
# Each part must end this many seconds after the start, so it inherits the time that others left.
DEADLINES = {"tests": 130, "world": 290, "benchmark": 390, "compiled": 525}
SMALL_RUN = "--width 16 --heads 2 --layers 1 --max-examples 7 --max-steps 30".split()


def python(deadline: float, *args: object) -> str:
    command, limit = [sys.executable, *map(str, args)], deadline - time.monotonic()
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=limit)
    if done.returncode:
        raise RuntimeError((done.stdout + done.stderr)[-3000:])
    return done.stdout


def tests(args: argparse.Namespace, deadline: float) -> str:
    chosen = ["tests/test_devices.py", "-m", "not slow" if args.small else "", "-k", args.device]
    summary = python(deadline, "-m", "pytest", "-q", *chosen).splitlines()[-1]
    if "skipped" in summary:
        raise RuntimeError(f"the device is not available: {summary}")
    return summary


def world(args: argparse.Namespace, deadline: float) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        command = ["train.py", "--device", args.device, "--out", folder]
        command += SMALL_RUN if args.small else []
        checkpoint = Path(folder, "checkpoints", "enhance.pt")
        first = [sys.executable, *command, "--checkpoint-seconds", "0"]
        with subprocess.Popen(first, cwd=ROOT, stdout=subprocess.DEVNULL) as process:
            while (
                not checkpoint.exists() and process.poll() is None and time.monotonic() < deadline
            ):
                time.sleep(0.01)
            process.kill()
        if not checkpoint.exists():
            raise RuntimeError(f"no checkpoint to resume: train.py ended with {process.returncode}")
        step = torch.load(checkpoint, map_location="cpu")["step"]
        scores = json.loads(python(deadline, *command, "--json"))
        dtype = json.loads(Path(folder, "run.json").read_bytes())["dtypes"][args.device]
    if not args.small and scores["rows"]["icap"]["evi_r_star"] < 70:  # No prompt gets about 38.
        raise RuntimeError(f"iCAP has not learnt: {scores['rows']}")
    return {"dtype": dtype, "resumed_from_step": step, **scores}


def benchmark(args: argparse.Namespace, deadline: float, flags: str = "") -> dict[str, Any]:
    shape = "tiny --batch 4 --prompts 2 --repeats 1" if args.small else _shape_that_fits(args)
    words = f"bench.py --json --device {args.device} --random {shape} {flags}".split()
    return {"shape": shape, **json.loads(python(deadline, *words))}


def _shape_that_fits(args: argparse.Namespace) -> str:
    """The paper's shapes need a large card. A smaller one, such as a T4, gets bart-base's."""
    large = args.device == "cuda" and torch.cuda.get_device_properties(0).total_memory > 39e9
    return "large --batch 32" if large else "base --batch 8"


PARTS: dict[str, Callable[[argparse.Namespace, float], object]] = {
    "tests": tests,
    "world": world,
    "benchmark": benchmark,
    "compiled": partial(benchmark, flags="--compile --work train"),
}


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--small", action="store_true", help="tiny shapes, to try this script")
    parser.add_argument("--out", type=Path, default=Path("gpu-check.json"))
    args, start = parser.parse_args(argv), time.monotonic()
    if args.device == "cuda" and not torch.cuda.is_available():
        sys.exit(f"error: torch {torch.__version__} sees no GPU. See TORCH in the README.")
    name = torch.cuda.get_device_name() if args.device == "cuda" else "cpu"
    results: dict[str, Any] = {"device": name, "torch": str(torch.__version__)}
    for name, part in PARTS.items():
        began = time.monotonic()
        try:
            results[name] = {"result": part(args, start + DEADLINES[name])}
        except (RuntimeError, ValueError, subprocess.TimeoutExpired) as error:
            results[name] = {"error": str(error)}
        results[name]["seconds"] = seconds = round(time.monotonic() - began)
        print(f"{name}: {'FAILED' if 'error' in results[name] else 'passed'} in {seconds} s")
        args.out.write_text(json.dumps(results, indent=1) + "\n", encoding="utf-8")
    print(f"Wrote {args.out}")
    sys.exit(any("error" in results[name] for name in PARTS))


if __name__ == "__main__":
    main()
