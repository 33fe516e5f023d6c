"""The first command. A pretend interpreter notes what `make` asks of it, and installs nothing."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import ROOT

pytestmark = pytest.mark.skipif(not shutil.which("make"), reason="needs make")

# Like the real one, its venv keeps an interpreter that is already there, unless it is cleared.
PYTHON = """#!/bin/sh
case "$*" in
    -VV) echo "Python {name}";;
    -c*) exec {real} -c "import sys; sys.version_info = {version}; $2";;
    "-m venv"*) case "$*" in *--clear*) rm -rf .venv;; esac
        mkdir -p .venv/bin; [ -e .venv/bin/python ] || cp "$0" .venv/bin/python;;
    *) echo "{name} $*" >> calls; case "$*" in *"{lacks}"*) exit 1;; esac;;
esac
"""


@pytest.fixture
def make(tmp_path):
    def run(*words, **interpreters):
        for name, (version, lacks) in interpreters.items():
            script = PYTHON.format(name=name, real=sys.executable, version=version, lacks=lacks)
            (tmp_path / name).write_text(script)
            (tmp_path / name).chmod(0o755)
        (tmp_path / "calls").write_text("")
        environment = {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
        done = subprocess.run(
            ["make", *words], cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        return done, (tmp_path / "calls").read_text().splitlines()

    for name in ("Makefile", "pyproject.toml"):
        shutil.copy(ROOT / name, tmp_path)
    return run


@pytest.mark.parametrize("lacks, takes_another", [("nothing", False), ("torch==2.13.0", True)])
def test_make_takes_another_torch_only_where_ours_has_no_build(make, lacks, takes_another):
    done, calls = make("run", python3=((3, 15), lacks))
    assert done.returncode == 0 and "torch==2.13.0" in calls[0] and calls[-1] == "python3 train.py"
    assert any("torch>=2.6" in call for call in calls) == takes_another
    assert not any("[dev]" in call for call in calls) and make("run")[1] == calls[-1:]


def test_a_torch_that_was_asked_for_is_never_swapped_for_another(make):
    done, calls = make("run", "TORCH=torch>=2.7.0", python3=((3, 12), "2.7.0"))
    assert done.returncode and len(calls) == 1


def test_an_old_python_is_told_so(make):
    done, calls = make("run", python3=((3, 9), "nothing"))
    assert done.returncode and "Python 3.10 or later" in done.stderr and "PYTHON=" in done.stderr
    assert not calls


@pytest.mark.parametrize("fails_at", ["torch", "--quiet .", "nothing"])
def test_the_interpreter_that_is_named_takes_the_place_of_an_earlier_one_and_stays(make, fails_at):
    make("run", python3=((3, 11), fails_at))
    done, calls = make("run", "PYTHON=other", other=((3, 12), "nothing"))
    assert done.returncode == 0 and all(call.startswith("other ") for call in calls) and calls[1:]
    assert make("run")[1] == make("run", "PYTHON=other")[1] == ["other train.py"]


@pytest.mark.slow
def test_make_keeps_the_torch_of_the_active_environment_even_if_that_is_its_own(tmp_path):
    shutil.copy(ROOT / "Makefile", tmp_path)
    for active in (Path(sys.prefix), tmp_path / ".venv"):
        (tmp_path / ".venv/ready").unlink(missing_ok=True)
        environment = {"PATH": f"{active}/bin:{os.environ['PATH']}"}
        subprocess.run(["make", ".venv/ready", "TORCH="], cwd=tmp_path, env=environment, check=True)
        subprocess.run([tmp_path / ".venv/bin/python", "-c", "import torch"], check=True)
