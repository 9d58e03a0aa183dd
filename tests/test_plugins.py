"""Plug-ins, and the errors that a Python caller gets."""

import subprocess
import sys
import types
from importlib.metadata import EntryPoint
from pathlib import Path

import numpy as np
import pytest

import probekit
from probekit import ProbekitError, Stream, make_job, train_probes
from probekit.config import compute_digest
from probekit.plugins import digest_code
from probekit.probes.linear import LinearProbe
from probekit.probes.registry import resolve_probe
from probekit.training.runs import RunConfig

SOURCE = """
from probekit.probes.linear import LinearProbe
FACTOR = 2
def transform(logits, offset=1):
    return logits * FACTOR + offset
class Mine(LinearProbe):
    class Options(LinearProbe.Options):
        rank: int = 7
    exponent = 3
    def forward(self, activations):
        assert "a" in {"a", "b", "c"}
        return transform(super().forward(activations)) ** self.exponent
"""
JOB = make_job("notebook:Mine", 1, steps=2)


@pytest.fixture
def define_probe(monkeypatch):
    """Run source code in a module without a file, as a notebook's cell does."""
    monkeypatch.setitem(sys.modules, "notebook", module := types.ModuleType("notebook"))

    def execute_source(source):
        exec(source, vars(module))
        return module.Mine

    return execute_source


@pytest.mark.parametrize(
    "change",
    [
        ("FACTOR = 2", "FACTOR = 3"),
        ("offset=1", "offset=2"),
        ("= 3", "= 1"),
        ("= 7", "= 8"),
        ("+ off", "- off"),
    ],
)
def test_digest_covers_referenced_definitions(define_probe, change):
    original = digest_code(define_probe(SOURCE))
    assert digest_code(define_probe(SOURCE.replace(*change))) != original
    assert digest_code(define_probe("\n\n" + SOURCE)) == original


@pytest.mark.parametrize(("directory", "is_library"), [("site-packages", True), ("src", False)])
def test_digest_ignores_library_code_outside_the_environment(
    define_probe, monkeypatch, directory, is_library
):
    monkeypatch.setitem(sys.modules, "helpers", module := types.ModuleType("helpers"))
    module.__file__, digests = f"/elsewhere/{directory}/helpers.py", set()
    for factor in 2, 3:
        exec(f"def transform(logits): return {factor} * logits", vars(module))
        digests.add(digest_code(define_probe(SOURCE + "from helpers import transform")))
    assert len(digests) == (1 if is_library else 2)


def test_redefined_probe_gets_a_new_run(define_probe, tiny_cache):
    runs = []
    for source in SOURCE, SOURCE.replace("= 3", "= 1"), SOURCE:
        define_probe(source)
        runs += train_probes(tiny_cache, [JOB])
    assert runs[0] == runs[2] != runs[1]


def test_stdin_probe_digest_is_stable_across_processes(tiny_cache):
    script = f"""{SOURCE}
import probekit
job = probekit.make_job("__main__:Mine", 1, steps=2)
print(probekit.train_probes(probekit.open_cache({str(tiny_cache.directory)!r}), [job]))
"""
    for _ in range(2):
        subprocess.run([sys.executable, "-"], input=script, text=True, check=True)
    assert len(list(Path("probes").iterdir())) == 1


def test_run_with_the_file_digest_of_format_1_is_reused(tiny_cache, monkeypatch):
    monkeypatch.delitem(sys.modules, "stored_probe", raising=False)
    Path("stored_probe.py").write_text(SOURCE)
    job = make_job("stored_probe:Mine", 1, steps=2)
    (run,) = train_probes(tiny_cache, [job], out="run")
    update = {"probe_code": compute_digest(SOURCE.encode())}
    RunConfig.read(run).model_copy(update=update).write(run)
    assert train_probes(tiny_cache, [job], out="run") == [run]


def test_entry_point_names_a_probe(monkeypatch):
    entry = EntryPoint("installed", "probekit.probes.linear:LinearProbe", "probekit.probes")
    monkeypatch.setattr(
        "probekit.plugins.entry_points", lambda group: [entry] * (group == entry.group)
    )
    assert resolve_probe("installed") is LinearProbe
    with pytest.raises(ProbekitError, match="relational, installed, or module:attribute"):
        resolve_probe("absent")


@pytest.mark.parametrize(
    "expression",
    [
        "make_job('linear', -1)",
        "make_job('linear', 1, steps='many')",
        "make_job('linear', 1, unknown=1)",
        "probekit.Prior(seed=-1)",
        "probekit.Prior().table('valid', 0)",
        "probekit.Prior().table('val', -1)",
        "probekit.WidePrior().table('val', 0.5)",
        "Stream('mini')",
        "Stream(encoder, 'paper')",
        "Stream(encoder, label='other')",
        "Stream.after('cache')",
        "probekit.build_cache('mini')",
        "probekit.build_cache(encoder, 3)",
        "probekit.build_cache(encoder, data=[np.ones((5, 3))])",
        "probekit.open_cache(None)",
        "probekit.open_cache(cache.directory, encoder='mini')",
        "cache.activations('train', 999, 1)",
        "cache.activations('train', 0, 'one')",
        "cache.table('valid', 0)",
        "cache.split('val', 1)",
        "cache.split('val', [1])[0][2]",
        "encoder.activations(np.ones((5, 3)), layers=[1.5])",
        "encoder.activations(np.ones((5, 3)), label='other')",
        "train_probes('cache', [JOB])",
        "train_probes(cache, JOB)",
        "train_probes(cache, ['linear'])",
        "probekit.load_encoder('mini', precision='half')",
        "probekit.load_probe(None)",
    ],
)
def test_invalid_input_raises_probekit_error(tiny, tiny_cache, expression):
    names = {"encoder": tiny, "cache": tiny_cache, "np": np, "probekit": probekit, "Stream": Stream}
    with pytest.raises(ProbekitError) as raised:
        eval(expression, globals() | names)
    assert isinstance(raised.value, ValueError) and " --" not in str(raised.value)
