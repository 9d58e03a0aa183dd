"""The manual's examples run, and its links resolve."""

import re
import shlex
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from typer.main import get_command

import probekit
from benchmarks.reference import write_random_checkpoint
from probekit import Prior
from probekit.analysis.presets import BUDGETS
from probekit.cli.app import app, main
from probekit.plugins import resolve
from probekit.training.presets import PRESETS

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("[a-z]*/*.md")])
BLOCK = re.compile(r"^```(python|sh)\n(.*?)^```", re.DOTALL | re.MULTILINE)

# The small budgets: every difference between an example and what the test runs is listed here.
SMALL_PRIOR = Prior(train_variables=[4], train_rows=24, test_variables=[4], test_rows=40)
SMALL_SPLITS = {"val": 2, "test": 2}
SMALL_STUDY = SMALL_SPLITS | {
    "settings": {"steps": 1, "batch_size": 1, "validations": 1, "tokens": 2, "whiten": False},
    "prior": SMALL_PRIOR,
    "observational": 1,
    "role_tasks": 3,
}
APPENDED_OPTIONS = {  # the last occurrence of an option wins
    "cache": "--train 4 --val 2 --test 2",
    "probe": "--steps 2 --batch-size 2",
    "sae": "--steps 2 --batch-size 2",
    "pretrain": "--steps 2 --width 16 --batch-size 2",
    "evaluate": "--resamples 1",
    "intervene": "--seeds 1 --layers 1",
    "study": "--only encoders",  # plans the grid; tests/test_study.py runs grids
}
REPLACEMENTS = {
    "$SLURM_ARRAY_TASK_ID/8": "0/1",
    "seeds=3)": "seeds=1, layers=[1])",
}
# Only the options are checked of commands with a placeholder, a download or no small budget.
PARSE_ONLY = re.compile(
    r"\b[A-Z]{3,}\b|tabpfn-v|--dry-run|^(demo|degrade|setup-avici|study (all|layers encoders))\b"
)


@pytest.fixture
def example_environment(monkeypatch):
    """Apply the small budgets, and create the files that examples leave to the reader."""
    monkeypatch.setenv("PROBEKIT_ENCODER", "mini")
    monkeypatch.setenv("LOKY_MAX_CPU_COUNT", "1")  # one worker process for a baseline
    monkeypatch.setattr(
        "probekit.priors.registry.resolve",
        lambda kind, name, priors: resolve(kind, name, priors | {"paper": SMALL_PRIOR}),
    )
    for name, preset in PRESETS.items():
        monkeypatch.setitem(PRESETS, name, preset.model_copy(update=SMALL_SPLITS))
    for name, budget in BUDGETS.items():
        monkeypatch.setitem(BUDGETS, name, budget.model_copy(update=SMALL_STUDY))
    monkeypatch.syspath_prepend(Path.cwd())
    for index, path in enumerate(
        map(Path, ["first/model.ckpt", "second/model.ckpt", "other.ckpt"])
    ):
        path.parent.mkdir(exist_ok=True)
        write_random_checkpoint(path, width=16, layers=4 + index, heads=2)
    values = np.random.default_rng(0).normal(size=(60, 3))
    pd.DataFrame(values, columns=["age", "dose", "outcome"]).to_csv("patients.csv", index=False)
    yield
    for path in Path().glob("*.py"):
        sys.modules.pop(path.stem, None)


def run_shell_block(code):
    """Run the block's `probekit` commands in this process, also those that torchrun would start."""
    for line in re.findall(r"^(?:torchrun .*)?probekit (.*)", code.replace("\\\n", ""), re.M):
        command, *arguments = shlex.split(line, comments=True)
        if PARSE_ONLY.search(" ".join([command, *arguments])):
            get_command(app).commands[command].make_context(command, arguments)
            continue
        with pytest.raises(SystemExit) as exit_info:
            main([command, *arguments, *APPENDED_OPTIONS.get(command, "").split()])
        assert exit_info.value.code == 0, line


def get_page_id(page):
    return page.relative_to(ROOT).as_posix()


@pytest.mark.usefixtures("example_environment")
@pytest.mark.parametrize(
    "page", [page for page in PAGES if BLOCK.search(page.read_text("utf-8"))], ids=get_page_id
)
def test_examples_run(page):
    namespace, text = {"probekit": probekit}, page.read_text("utf-8")
    for old, new in REPLACEMENTS.items():
        text = text.replace(old, new)
    for language, code in BLOCK.findall(text):
        if language == "sh":
            run_shell_block(code)
        elif file_name := re.match(r"# (\w+\.py)\n", code):
            Path(file_name[1]).write_text(code, encoding="utf-8")
        else:
            exec(code, namespace)


@pytest.mark.parametrize("page", PAGES, ids=get_page_id)
def test_relative_links_resolve(page):
    for target, anchor in re.findall(r"\]\(([^)#:]*)#?([\w-]*)\)", page.read_text("utf-8")):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-").lower() for h in headings]
