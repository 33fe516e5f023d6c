"""Precisions, compiling, CUDA, and two processes."""

import json
import re
import shutil
import subprocess
import sys
from copy import deepcopy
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
    parse_flags,
    ragged,
    refusal,
    rows_of,
    smoke,
    start,
)
from torch.utils._python_dispatch import TorchDispatchMode

import data
import evaluate
import train
from icap import devices
from icap.checkpoints import read_log
from icap.corpora import load_dataset
from icap.devices import Machine, chunks, fused_is_faster, held_in
from icap.errors import UserError
from icap.rows import all_methods
from icap.runs import Run
from prompter import ICap, build_parts
from settings import SMALL

METHODS = all_methods()
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


@pytest.mark.parametrize("name", list(METHODS))
def test_a_training_step_never_reads_a_value_back_from_the_device(parts, world, name):
    """Tensors on the meta device have no values, so any read would raise."""
    method = METHODS[name](replace(parts, relations=world.relations)).to("meta")
    pairs = data.step_pairs(world.splits["train"])[:8]
    optimizer = torch.optim.AdamW([p for p in method.parameters() if p.requires_grad])
    loss = train.backward(method, method, pairs, Machine(torch.device("meta")), NO_SCALER)
    train.update(method, optimizer, NO_SCALER)
    assert loss["loss"].is_meta and optimizer.state


MANY_SHAPES = """
import re, torch
from icap import devices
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
        {e["training"]: e["loss"] for e in read_log(folder)} for folder in (tmp_path, finished)
    )
    assert ours["icap"] != exact["icap"]
    assert ours == pytest.approx({name: exact[name] for name in ours}, rel=0.05)


@pytest.mark.parametrize("native", [True, False])
def test_pretrained_models_get_bf16_on_a_processor_that_has_it(monkeypatch, native):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: native)
    assert devices.dtype_for("cpu", {}, pretrained=True) == ("bfloat16" if native else None)
    assert devices.dtype_for("cpu", {}) is None
    assert devices.dtype_for("cpu", Run.open(ROOT / "tests/formats/1").dtypes, True) == "float32"


def test_a_bf16_run_goes_on_in_fp16_on_a_card_that_would_emulate_bf16(copied, monkeypatch):
    run, chosen = Run.open(copied), []
    run.dtypes["cuda"] = "bfloat16"
    run.save_record()
    monkeypatch.setattr(devices, "_pick_device", lambda _: torch.device("cuda"))
    monkeypatch.setattr(
        devices, "start", lambda *args, **_: sys.exit(chosen.append(Machine.on(*args[:2]).dtype))
    )
    for native in (False, True):
        monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda native=native, **_: native)
        with pytest.raises(SystemExit):
            smoke(copied)
    assert chosen == [torch.float16, torch.bfloat16]


@pytest.mark.parametrize("name", ["icap", "pointer"])
def test_the_loss_gets_fp32_logits_under_autocast(parts, world, monkeypatch, name):
    seen, real = set(), torch.nn.functional.cross_entropy
    monkeypatch.setattr(
        "torch.nn.functional.cross_entropy",
        lambda x, *a, **k: seen.add(x.dtype) or real(x, *a, **k),
    )
    method = METHODS[name](replace(parts, relations=world.relations))
    evaluate.validate(
        method, data.step_pairs(world.examples[:2]), replace(CPU, dtype=torch.bfloat16)
    )
    assert seen == {torch.float32}


def test_mps_gets_the_plain_attention():
    assert not fused_is_faster(SimpleNamespace(is_mps=True, is_cpu=False))
    assert fused_is_faster(SimpleNamespace(is_mps=False, is_cpu=False))


@pytest.mark.parametrize("own", [{}, {"OMP_WAIT_POLICY": "ACTIVE"}])
@pytest.mark.parametrize("program", ["train", "evaluate"])
def test_the_wait_policy_is_set_before_torch_loads_unless_the_user_chose(monkeypatch, program, own):
    for name in ("OMP_WAIT_POLICY", "GOMP_SPINCOUNT"):
        monkeypatch.delenv(name, raising=False)
    for name, value in own.items():
        monkeypatch.setenv(name, value)
    hook = (
        "lambda e, a: e == 'import' and a[0] == 'torch' and sys.exit(os.getenv('OMP_WAIT_POLICY'))"
    )
    said = start("-c", f"import os, sys; sys.addaudithook({hook}); import {program}").communicate()[
        1
    ]
    assert said.strip() == own.get("OMP_WAIT_POLICY", "PASSIVE")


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
    for preset, name, kind in [
        ("tiny", None, "cpu"),
        ("tiny", "mps", "mps"),
        ("small", None, "mps"),
    ]:
        assert Machine.on(devices.device_for(preset, name)).device.type == kind
    Machine(torch.device("mps"), micro_batch=2).map(lambda items: items, range(6))
    assert len(freed) == 3


def test_a_gpu_that_torch_cannot_use_gets_a_message(monkeypatch, capsys):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(shutil, "which", lambda name: name)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    for name in (None, "cpu"):
        devices.device_for("tiny", name)
        assert capsys.readouterr().err.count("cannot use this machine's GPU") == (not name)

    def no_kernels(*_):
        raise RuntimeError("no kernel image is available")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "set_device", no_kernels)
    assert "see TORCH in the README" in refusal(train.main, ["--out", "unused"])


def test_a_change_to_a_frozen_weight_takes_effect_under_autocast(parts, world):
    method, pairs = ICap(parts), data.step_pairs(world.examples[:2])
    machine, weight = replace(CPU, dtype=torch.bfloat16), parts.plm.decoder.layers[0].up.weight
    before = evaluate.validate(method, pairs, machine)
    with torch.autocast("cpu", torch.bfloat16):
        loss = method(pairs)[0]
        weight.data.zero_()
        assert method(pairs)[0] != loss
    assert evaluate.validate(method, pairs, machine) != before


def test_frozen_matrices_are_held_in_16_bits_and_come_back_whole_unless_changed(parts):
    method = ICap(parts)
    before = deepcopy(method.state_dict())
    with held_in(torch.bfloat16, method.frozen_matrices()):
        assert method.plm.tokens.weight.dtype == torch.bfloat16
        assert method.projection.weight.dtype == torch.float32
        method.plm.tokens.weight.data.zero_()
    before["plm.tokens.weight"].zero_()
    torch.testing.assert_close(method.state_dict(), before, rtol=0, atol=0)


@pytest.mark.slow
def test_everything_runs_on_a_pretend_accelerator():
    out, _ = start("-m", "pytest", "-q", "tests/on_pretend.py").communicate()
    assert re.search(r"^\d+ passed in", out, re.MULTILINE), out


@pytest.mark.full
def test_the_gpu_check_works_at_small_shapes(tmp_path):
    command = ["env", "ICAP_CHECK=cpu", sys.executable, "-m", "pytest", ROOT / "tests/gpu_check.py"]
    subprocess.run(command, cwd=tmp_path, check=True)
    results = json.loads((tmp_path / "gpu-check.json").read_text())
    assert 0 < results["world"]["resumed_from_step"] < 30
    assert results["benchmark[compiled]"]["train_vs_peer"] > 0


@pytest.mark.full
def test_the_compiled_benchmark_fails_if_it_runs_out_of_graphs():
    code = "import torch._dynamo, sys; from scripts import bench"
    code += "; torch._dynamo.config.recompile_limit = 1; bench.main(sys.argv[1:])"
    process = start("-c", code, *"--random tiny --batch 4 --compile".split())
    assert "recompile" in process.communicate()[1].lower() and process.returncode


@needs_cuda
def test_a_cuda_step_does_not_synchronise(parts, world):
    method, machine = ICap(parts).cuda(), Machine.on("cuda")
    optimizer, scaler = train.build_optimizer(method, 0.1), torch.GradScaler(enabled=False)
    torch.cuda.set_sync_debug_mode("error")
    try:
        loss = train.backward(method, method, ragged(world), machine, scaler)
        train.update(method, optimizer, scaler)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert loss["loss"].isfinite()


@pytest.mark.full
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_cuda)])
def test_compiled_layers_give_the_same_gradient_and_take_new_shapes(parts, world, device):
    method, machine = ICap(parts).to(device), Machine(torch.device(device))
    first, *others = chunks(data.step_pairs(world.examples)[:50], 9)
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
import sys, torch, train
from icap import devices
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
    run = Run.open(tmp_path)
    steps = [(entry["training"], entry["step"]) for entry in read_log(run.path)]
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
import tqdm.std
from icap import devices
clock = [0]
tqdm.std.time = lambda: clock[0]
with devices.CPU.progress("icap", 600) as bar:
    for _ in range(600):
        clock[0] += 1
        bar.set_postfix_str("loss 0.5", refresh=False)
        bar.update()
"""


def test_off_a_terminal_progress_is_a_few_plain_lines_or_none(monkeypatch):
    lines = list(filter(str.strip, start("-c", PROGRESS).communicate()[1].splitlines()))
    assert 5 < len(lines) < 70
    assert all(re.fullmatch(r"icap: step \d+ of 600, loss 0.5, [\d:]+ left", x) for x in lines)
    monkeypatch.setenv("TQDM_DISABLE", "1")
    assert start("-c", PROGRESS).communicate()[1] == ""


@pytest.mark.parametrize("loader", ["torch.load", "safetensors.torch.load_file"])
@pytest.mark.parametrize(
    "error", [MemoryError(), RuntimeError("mmap: Cannot allocate memory (12)")]
)
def test_running_out_of_memory_while_loading_is_not_taken_for_damage(
    tmp_path, monkeypatch, loader, error
):
    def too_much(*_, **__):
        raise error

    folder = shutil.copytree(ROOT / "tests/formats/7-cut", tmp_path / "run")
    monkeypatch.setattr(loader, too_much)
    flags = "--width 8 --max-examples 3 --max-steps 6 --method finetune --ignore-edits".split()
    message = refusal(smoke, folder, *flags)
    assert "out of memory" in message and "--micro-batch" in message and "deleted" not in message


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
    parts = build_parts(dataset, replace(SMALL, max_steps=3))
    dataset, machine = (
        replace(dataset, splits=dataset.splits | {"valid": []}),
        replace(CPU, dtype=torch.float16),
    )

    def watched(method, optimizer, scaler):
        scales.append(scaler.get_scale())
        update(method, optimizer, scaler)
        scales.append(scaler.get_scale())  # A skipped update halves the scale.

    monkeypatch.setattr(train, "update", watched)
    with HalfProducts():
        if name == "enhance":
            train.enhance_plm(parts, dataset, machine)
        else:
            train.train_method(name, parts, dataset, machine)
    assert len(scales) == 6 and len(set(scales)) == 1 and scales[0] > 1


@pytest.mark.parametrize("dtype", ["bf16", "BF16", "bfloat16", torch.bfloat16])
def test_a_dtype_may_be_spelt_as_the_docs_spell_it(finished, dtype):
    assert evaluate.load(finished, device=CPU.device, dtype=dtype).machine.dtype == torch.bfloat16
    assert parse_flags(["--dtype", dtype])[1].dtype == "bfloat16"
    with pytest.raises(UserError, match="int8 is none of: fp32"):
        evaluate.load(finished, dtype="int8")
