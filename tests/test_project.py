import ast
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from probekit import ProbekitError
from probekit.baselines.registry import BASELINES, load_baseline

ROOT = Path(__file__).parents[1]
PACKAGES = [
    "data",
    "priors",
    "io",
    "models",
    "activations",
    "probes",
    "metrics",
    "training",
    "sae",
    "discovery",
    "baselines",
    "analysis",
    "cli",
]
# `--help`, `inspect` and result analysis use these modules, and importing torch takes seconds.
TORCH_FREE_MODULES = [
    "activations.manifest",
    "activations.shards",
    "analysis.config",
    "analysis.presets",
    "analysis.results",
    "cli.app",
    "metrics.summary",
    "models.metadata",
    "probes.options",
    "training.presets",
    "training.runs",
]


def test_lightweight_modules_do_not_import_torch():
    script = f"""
import importlib, sys
for name in {TORCH_FREE_MODULES}:
    importlib.import_module(f"probekit.{{name}}")
    assert "torch" not in sys.modules, f"probekit.{{name}} imports torch"
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_encoding_does_not_import_the_compiler():
    script = """
import sys, numpy, probekit
probekit.load_encoder("mini", precision="float32", device="cpu").activations(numpy.eye(4))
assert "torch._dynamo" not in sys.modules
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(
    ("name", "package"),
    [("gies", "gies"), ("r2-sort", "CausalDisco"), ("igsp", "graphical_model_learning")],
)
def test_missing_baseline_package_error_names_extra(name, package, monkeypatch):
    for module in list(sys.modules):
        if module.startswith(f"{package}."):
            monkeypatch.delitem(sys.modules, module)
    monkeypatch.setitem(sys.modules, package, None)
    monkeypatch.delitem(sys.modules, f"probekit.baselines.{BASELINES[name].module}", raising=False)
    with pytest.raises(ProbekitError, match=f"needs the package {package}") as error_info:
        load_baseline(name, 1)
    (extra,) = re.findall(r"pip install '\.\[(\w+)\]'", str(error_info.value))
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    distribution = package.lower().replace("_", "-")
    assert any(line.startswith(distribution) for line in project["optional-dependencies"][extra])


@pytest.mark.parametrize("package", PACKAGES[:-1])
def test_package_imports_follow_layer_order(package):
    imported = {
        node.module.split(".")[1]
        for path in (ROOT / "probekit" / package).rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        if isinstance(node, ast.ImportFrom) and node.module.startswith("probekit.")
    }
    assert imported
    assert not imported & set(PACKAGES[PACKAGES.index(package) + 1 :])
