"""Precisions, compiling, CUDA, and two processes."""

import importlib
import json
import re
import shutil
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from conftest import (
    CPU,
    EXAMPLE,
    NO_SCALER,
    ROOT,
    SMOKE,
    contents,
    gradients,
    ragged,
    refusal,
    rows_of,
    smoke,
    start,
)
from torch.utils._python_dispatch import TorchDispatchMode

import data
import train
from corpora import load_dataset
from devices import Machine
from fast_ops import Linear
from flags import parse_flags
from prompter import METHODS, ICap, build_parts
from runs import Run
from settings import SMALL

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


@pytest.mark.parametrize("name", list(METHODS))
def test_a_training_step_never_reads_a_value_back_from_the_device(parts, world, name):
    """Tensors on the meta device have no values, so any read would raise."""
    method = METHODS[name](replace(parts, relations=world.relations)).to("meta")
    pairs = data.step_pairs(world.splits["train"])[:8]
    optimizer = torch.optim.AdamW([p for p in method.parameters() if p.requires_grad])
    loss = train.backward(method, method, pairs, Machine(torch.device("meta")), NO_SCALER)
    train.update(optimizer, NO_SCALER, 0.1)
    assert loss.is_meta and optimizer.state


MANY_SHAPES = """
import re, torch, devices
with devices.start("cpu", None):
    for sizes in (range(2000, 2100), range(1000, 2000)):
        for size in sizes:
            torch.nn.functional.gelu(torch.ones(size))
        print(re.search("VmRSS:(.*)kB", open("/proc/self/status").read())[1])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_does_not_grow_with_the_number_of_batch_shapes():
    before, after = map(int, start("-c", MANY_SHAPES).communicate()[0].split())
    assert after - before < 5000  # kB; with every kernel kept, over 20,000


@pytest.mark.parametrize(
    "device, flags",
    [
        ("cpu", "--dtype bfloat16"),
        ("cpu", "--dtype float16"),
        pytest.param("cuda", "--dtype float16", marks=needs_cuda),
        pytest.param("cuda", "", marks=needs_cuda),  # what this card's user gets
    ],
)
def test_sixteen_bit_runs_stay_close_to_fp32(tmp_path, finished, device, flags):
    smoke(tmp_path, "--device", device, *flags.split(), "--method", "icap", "prefix")
    ours, exact = (
        {e["training"]: e["loss"] for e in Run.open(folder, CPU).history()}
        for folder in (tmp_path, finished)
    )
    assert ours["icap"] != exact["icap"]
    assert ours == pytest.approx({name: exact[name] for name in ours}, rel=0.05)


@pytest.mark.parametrize("native", [True, False])
def test_pretrained_models_get_bf16_on_a_processor_that_has_it(monkeypatch, tmp_path, native):
    def dtype(*flags):
        return parse_flags(["--device", "cpu", "--out", str(tmp_path), *map(str, flags)])[1].dtype

    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: native)
    assert dtype("--dataset", "2wiki") == ("bfloat16" if native else None)
    assert dtype("--dataset", "2wiki", "--dtype", "float32") == "float32"
    assert dtype() is None
    shutil.copytree(ROOT / "tests" / "run-v1", tmp_path, dirs_exist_ok=True)
    assert dtype("--dataset", "2wiki") is None  # as when that run began


def test_a_resumed_run_and_a_variant_keep_their_dtype(tmp_path):
    whole = contents(smoke(tmp_path / "whole", "--dtype", "bfloat16"))
    smoke(tmp_path / "cut", "--dtype", "bfloat16", "--stage", "enhance")
    smoke(tmp_path / "variant", "--from", tmp_path / "cut")
    for folder in (tmp_path / "variant", smoke(tmp_path / "cut")):
        assert contents(folder)["weights/icap.safetensors"] == whole["weights/icap.safetensors"]


def test_attention_is_kept_off_cudnn():
    torch.backends.cuda.enable_cudnn_sdp(True)
    Machine(torch.device("cuda"))
    assert not torch.backends.cuda.cudnn_sdp_enabled()


def test_a_mac_keeps_the_tiny_preset_off_mps_and_otherwise_frees_its_graphs(monkeypatch):
    freed = []
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch.mps, "empty_cache", lambda: freed.append(True))
    for flags, kind in {"": "cpu", "--device mps": "mps", "--preset small": "mps"}.items():
        assert Machine.on(parse_flags(flags.split())[1].device).device.type == kind
    Machine(torch.device("mps"), micro_batch=2).map(lambda items: items, range(6))
    assert len(freed) == 3


def test_a_gpu_that_torch_cannot_use_gets_a_message(monkeypatch, capsys):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(shutil, "which", lambda name: name)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    for flags in ([], ["--device", "cpu"]):
        parse_flags(flags)
        assert capsys.readouterr().err.count("cannot use this machine's GPU") == (not flags)

    def no_kernels(*_):
        raise RuntimeError("no kernel image is available")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "set_device", no_kernels)
    assert "see TORCH in the README" in refusal(train.main, [])


def test_a_frozen_weight_is_cast_once_and_again_when_it_changes():
    layer, x = Linear(8, 8).requires_grad_(False), torch.ones(2, 8, dtype=torch.bfloat16)

    def casts():
        with torch.autocast("cpu", torch.bfloat16):
            with torch.profiler.profile() as profile:
                ours = layer(x)
            assert torch.equal(ours, torch.nn.functional.linear(x, layer.weight, layer.bias))
        return sum(event.name == "aten::_to_copy" for event in profile.events())

    assert [casts(), casts()] == [2, 0]
    layer.weight.mul_(2)
    assert [casts(), casts()] == [1, 0]


@pytest.mark.slow
def test_everything_runs_on_a_pretend_accelerator():
    out, _ = start("-m", "pytest", "-q", "tests/on_pretend.py").communicate()
    assert re.search(r"^\d+ passed in", out, re.MULTILINE), out


@pytest.mark.slow
def test_the_gpu_check_works_at_small_shapes(tmp_path):
    flags = ["--device", "cpu", "--small", "--out", tmp_path / "out"]
    process = start("scripts/gpu_check.py", *flags)
    process.communicate()
    results = json.loads((tmp_path / "out").read_text())
    assert process.returncode == 0, results
    assert 0 < results["world"]["result"]["resumed_from_step"] < 30
    assert results["compiled"]["result"]["train_vs_peer"] > 0


def test_the_gpu_check_goes_on_past_a_part_that_fails_or_overruns(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    check = importlib.import_module("gpu_check")
    parts = {
        "tests": lambda _, end: check.python(end, "-c", "exit('broken')"),
        "world": lambda _, end: check.python(end - 999, "-c", "import time; time.sleep(99)"),
        "compiled": lambda _, end: check.python(end, "-c", "print(end='fine')"),
    }
    monkeypatch.setattr(check, "PARTS", parts)
    with pytest.raises(SystemExit, match="True"):
        check.main(["--device", "cpu", "--out", str(tmp_path / "out")])
    results = json.loads((tmp_path / "out").read_text())
    assert "broken" in results["tests"]["error"] and "timed out" in results["world"]["error"]
    assert results["compiled"]["result"] == "fine"


@needs_cuda
def test_a_cuda_step_does_not_synchronise(parts, world):
    method, machine = ICap(parts).cuda(), Machine.on("cuda")
    optimizer, scaler = train.build_optimizer(method, machine)
    torch.cuda.set_sync_debug_mode("error")
    try:
        loss = train.backward(method, method, ragged(world), machine, scaler)
        train.update(optimizer, scaler, 0.1)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert loss.isfinite()


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_cuda)])
def test_compiled_layers_give_the_same_gradient_and_take_new_shapes(parts, world, device):
    method, machine = ICap(parts).to(device), Machine(torch.device(device))
    first, *others = data.batches(data.step_pairs(world.examples)[:50], 9, "")
    train.backward(method, method, others[-1], machine, NO_SCALER)
    expected, names = gradients(method), list(method.state_dict())
    train.compile_layers(method)
    train.backward(method, method, first, machine, NO_SCALER)
    with torch.compiler.set_stance("fail_on_recompile"):
        for batch in others:
            method.zero_grad()
            train.backward(method, method, batch, machine, NO_SCALER)
    torch.testing.assert_close(gradients(method), expected, rtol=1e-3, atol=1e-4)
    assert list(method.state_dict()) == names  # so its files load when not compiled


def torchrun(*args):
    loopback = "--nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0"
    process = start(
        "-m", "torch.distributed.run", *loopback.split(), "--local-addr=127.0.0.1", *args
    )
    out, err = process.communicate(timeout=150)
    assert process.returncode == 0 and "Warning:" not in err, err
    return out


TWO_PROCESSES = """
import sys, torch, devices, train
method, batches = torch.load(sys.argv[1], weights_only=False)
with devices.start("cpu", None, micro_batch=2) as machine:
    model, found = torch.nn.parallel.DistributedDataParallel(method), []
    for batch in batches:
        method.zero_grad()
        train.backward(method, model, batch, machine, torch.GradScaler("cpu", enabled=False))
        found.append({k: p.grad.clone() for k, p in method.named_parameters() if p.requires_grad})
    seen = []
    squares = machine.map(lambda items: seen.extend(items) or [i * i for i in items], range(7))
    torch.save((found, seen, squares), f"{sys.argv[1]}.{machine.rank}")
"""


@pytest.mark.slow
def test_two_processes_get_ones_gradient_and_see_each_question_once(tmp_path, parts, world):
    method, expected = ICap(parts), []
    batches = [ragged(world)[:7], ragged(world)[:1]]  # the second leaves one process idle
    torch.save((method, batches), tmp_path / "job")
    (tmp_path / "script.py").write_text(TWO_PROCESSES)
    torchrun(tmp_path / "script.py", tmp_path / "job")
    for batch in batches:
        train.backward(method, method, batch, CPU, NO_SCALER)
        expected.append(gradients(method))
    found, seen, squares = zip(*(torch.load(tmp_path / f"job.{i}") for i in range(2)), strict=True)
    torch.testing.assert_close(found, (expected, expected), rtol=1e-3, atol=1e-5)
    assert sorted(seen[0] + seen[1]) == list(range(7)) and all(seen)
    assert squares == ([0, 1, 4, 9, 16, 25, 36],) * 2


@pytest.mark.slow
def test_torchrun_runs_every_stage_with_one_writer(tmp_path, finished):
    out = torchrun(
        "train.py", *SMOKE, "--out", tmp_path, "--no-filler", "--method", "icap", "qa", "pointer"
    )
    assert out.count("| oracle") == 1
    assert {row["n"] for row in rows_of(tmp_path).values()} == {7}
    run = Run.open(tmp_path, CPU)
    steps = [(entry["training"], entry["step"]) for entry in run.history()]
    assert len(steps) == len(set(steps))
    assert run.load("icap").say([("Who is",)], 3)  # loads in one process


ONE_IS_SIGNALLED = """
import os, signal, sys, train
update, calls = train.update, []
def counting(*args):
    calls.append(update(*args))
    if len(calls) == 3 and os.environ["RANK"] == "1":
        signal.raise_signal(signal.SIGTERM)
train.update = counting
try:
    train.main(sys.argv[1:])
except SystemExit as stop:
    print(stop.code)
"""


@pytest.mark.slow
def test_a_signal_to_one_process_saves_and_stops_both(tmp_path):
    (tmp_path / "script.py").write_text(ONE_IS_SIGNALLED)
    out = torchrun(tmp_path / "script.py", *SMOKE, "--max-steps", 9, "--out", tmp_path / "run")
    assert out.count("143") == 2
    assert torch.load(tmp_path / "run" / "checkpoints" / "enhance.pt")["step"] == 3


PROGRESS = """
import tqdm.std, devices
clock = [0]
tqdm.std.time = lambda: clock[0]
with devices.CPU.progress("icap", 600) as bar:
    for _ in range(600):
        clock[0] += 1
        bar.set_postfix_str("loss 0.5", refresh=False)
        bar.update()
"""


def test_off_a_terminal_progress_is_a_few_plain_lines_or_none(monkeypatch):
    lines = start("-c", PROGRESS).communicate()[1].splitlines()
    assert 5 < len(lines) < 20
    assert all(re.fullmatch(r"icap: step \d+ of 600, loss 0.5, [\d:]+ left", x) for x in lines)
    monkeypatch.setenv("TQDM_DISABLE", "1")
    assert start("-c", PROGRESS).communicate()[1] == ""


@pytest.mark.parametrize(
    "command, flags, advice",
    [
        ("train", "--preset tiny", "--micro-batch, such as 16"),
        ("train", "--preset small", "a smaller --plm"),
        ("train", "--preset paper", "--micro-batch, such as 8"),
        ("bench", "--random tiny", "a smaller --batch"),
        ("convert", "triples a.csv --out b", "Close other programs."),
    ],
)
def test_advice_on_running_out_of_memory_suits_the_command(monkeypatch, command, flags, advice):
    def too_much(*_, **__):
        raise MemoryError

    for work in ("commands.train.load_dataset", "bench.load_dataset", "convert.read_triples"):
        monkeypatch.setattr(work, too_much)
    message = refusal(importlib.import_module(command).main, flags.split())
    assert advice in message and ("--micro-batch" in message) == ("--micro-batch" in advice)


def test_the_gpu_checks_benchmark_fits_the_card(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    check, args = importlib.import_module("gpu_check"), SimpleNamespace(device="cuda", small=False)
    monkeypatch.setattr(check, "python", lambda _, *words: json.dumps({"ran": " ".join(words)}))
    for memory, shape in {15.8e9: "base --batch 8", 85e9: "large --batch 32"}.items():
        card = SimpleNamespace(total_memory=memory)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _, card=card: card)
        assert check.benchmark(args, 0)["ran"].endswith(shape)


class HalfProducts(TorchDispatchMode):
    """Multiplies fp16 matrices as a GPU does: summed in fp32, and rounded to fp16 at the end.

    The CPU's own fp16 kernels are many times slower.
    """

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        products = (torch.ops.aten.mm.default, torch.ops.aten.addmm.default)
        if operation in products and args[0].dtype == torch.float16:
            return operation(*(matrix.float() for matrix in args)).half()
        return operation(*args, **kwargs or {})


@pytest.mark.pretrained
@pytest.mark.parametrize("name", ["enhance", "icap"])
def test_a_pretrained_training_skips_none_of_its_first_updates_in_fp16(monkeypatch, name):
    dataset, update, scales = load_dataset(EXAMPLE), train.update, []
    parts = build_parts(dataset, replace(SMALL, max_steps=3, scatter=False))
    dataset, machine = (
        replace(dataset, splits=dataset.splits | {"valid": []}),
        replace(CPU, dtype=torch.float16),
    )

    def watched(optimizer, scaler, lr):
        scales.append(scaler.get_scale())
        update(optimizer, scaler, lr)
        scales.append(scaler.get_scale())  # A skipped update halves the scale.

    monkeypatch.setattr(train, "update", watched)
    with HalfProducts():
        if name == "enhance":
            train.enhance_plm(parts, dataset, machine)
        else:
            train.train_method(name, parts, dataset, machine)
    assert len(scales) == 6 and len(set(scales)) == 1 and scales[0] > 1
