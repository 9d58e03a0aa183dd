"""What commands print: results on standard output, and notes and progress on standard error."""

import json
import time
from collections.abc import Iterable, Sequence
from typing import Any, Self

from rich import box
from rich.console import Console, Group
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TaskID, TimeRemainingColumn
from rich.table import Table

from probekit.metrics.summary import Summary
from probekit.metrics.target_scores import METRIC_TITLES
from probekit.progress import Reporter

_LOG_SECONDS = 60  # between lines of progress, where there is no terminal


def console(*, stderr: bool = False) -> Console:
    """Return a console that interprets no markup, and is 200 columns wide if redirected."""
    output = Console(stderr=stderr, markup=False, highlight=False, emoji=False, soft_wrap=True)
    if not output.is_terminal:
        output.width = 200
    return output


class Terminal(Reporter):
    """Progress bars on a terminal, and an occasional line in a log."""

    def __init__(self) -> None:
        self.console = console(stderr=True)
        self.progress = Progress(
            "{task.description}",
            BarColumn(),
            MofNCompleteColumn(),
            TimeRemainingColumn(),
            "{task.fields[detail]}",
            console=self.console,
            transient=True,
            disable=not self.console.is_terminal,
        )
        self.bar: TaskID = self.progress.add_task("Starting", total=None, detail="")
        self.logged_at = time.monotonic()

    def __enter__(self) -> Self:
        if self.console.is_terminal:
            self.progress.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self.console.is_terminal:
            self.progress.stop()

    def note(self, text: str) -> None:
        self.console.print(text)

    def advance(self, task: str, done: int, total: int, detail: str = "") -> None:
        current_task = self.progress.tasks[0]
        if current_task.description != task or done < current_task.completed:
            self.progress.reset(self.bar)
        self.progress.update(self.bar, description=task, completed=done, total=total, detail=detail)
        if not self.console.is_terminal and time.monotonic() - self.logged_at > _LOG_SECONDS:
            self.note(f"{task}: {done:,} of {total:,} {detail}".rstrip())
            self.logged_at = time.monotonic()


def print_result(as_json: bool, content: Any, *renderables: Any) -> None:
    """Print `content` as JSON if `as_json`, and otherwise each of `renderables`."""
    if as_json:
        print(json.dumps(content, indent=2, default=str, allow_nan=False))
    else:
        for renderable in renderables:
            console().print(renderable)


def make_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> Table:
    table = Table(
        *header, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 0, 0, 1)
    )
    for column in table.columns:
        column.overflow = "fold"
    for row in rows:
        table.add_row(*row)
    return table


def make_score_table(summary: Summary) -> Group:
    """Means over tables, with their 95% intervals."""
    groups = [("all", summary.overall)] + [
        (f"{name} variables" if grouping == "features" else name, scores)
        for grouping, scores_by_group in summary.by.items()
        for name, scores in scores_by_group.items()
        if len(scores_by_group) > 1
    ]
    if summary.overall.metrics is not None:
        metrics = [name for name in summary.overall.metrics if name in METRIC_TITLES]
        metric_rows = (
            [name, str(scores.tables), *(scores.metrics[metric].text() for metric in metrics)]
            for name, scores in groups
            if scores.metrics
        )
        return Group(make_table(["", "n", *(METRIC_TITLES[name] for name in metrics)], metric_rows))
    rows = (
        [name, str(scores.tables)]
        + [metric.text() for metric in (scores.auroc, scores.ap, scores.f1)]
        + [scores.shd.text(1)]
        for name, scores in groups
    )
    table = make_table(["", "n", "AUROC", "AP", "F1", "SHD"], rows)
    overall = summary.overall
    lines = [
        f"Skeleton AP {overall.skeleton_ap.text()}, orientation "
        f"{overall.orientation.text()}, SID {overall.sid.text(1)}"
    ]
    if empty_count := overall.without_edges:
        lines.append(
            f"{empty_count} of the tables have no edge, and count only towards SHD and SID."
        )
    return Group(table, *lines)
