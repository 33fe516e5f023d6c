"""The package, installed from a wheel and from a git URL."""

import subprocess
import sys

import pytest
from conftest import ROOT, SMOKE


@pytest.mark.slow
@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_the_installed_commands_run_elsewhere_and_shadow_nothing(tmp_path, origin):
    def call(*command):
        return subprocess.check_output(list(map(str, command)), cwd=tmp_path, text=True)

    pip, site = [sys.executable, "-m", "pip", "--quiet"], tmp_path / "site"
    source = f"git+{ROOT.as_uri()}"
    if origin == "wheel":
        call(*pip, "wheel", "--no-deps", ROOT)
        (source,) = tmp_path.glob("*.whl")
    call(*pip, "install", "--no-deps", "--target", site, source)
    assert {path.name.split("-")[0] for path in site.iterdir()} == {"bin", "icap"}
    with_site = ["env", f"PYTHONPATH={site}"]
    assert "| icap " in call(*with_site, site / "bin" / "icap-train", *SMOKE)
    assert "| icap " in call(*with_site, site / "bin" / "icap-evaluate", "runs/world")
