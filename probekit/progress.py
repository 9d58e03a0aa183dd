"""How long jobs tell their caller what they are doing."""

import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from importlib import import_module
from importlib.util import find_spec
from typing import Any

_SECONDS_BEFORE_ESTIMATE = 10


class Reporter:
    """Receives the notes and progress of a job, and discards them. Subclass it to show them."""

    def note(self, text: str) -> None:
        """Receive a line of `text` that should stay visible."""

    def advance(self, task: str, done: int, total: int, detail: str = "") -> None:
        """Receive that `done` of the `total` units of `task` are finished, and a `detail`."""


class ProgressBar(Reporter):
    """Notes and a bar on standard error, in a terminal or notebook, or always if `is_forced`."""

    def __init__(self, *, is_forced: bool = False) -> None:
        self.is_forced, self.is_disabled = is_forced, False
        self._bar: Any = None
        self._task: tuple[str, int] | None = None

    @property
    def _is_enabled(self) -> bool:
        is_interactive = "ipykernel" in sys.modules or sys.stderr.isatty()
        return self.is_forced or (is_interactive and not self.is_disabled)

    def note(self, text: str) -> None:
        if self._is_enabled:
            print(text, file=sys.stderr)

    def advance(self, task: str, done: int, total: int, detail: str = "") -> None:
        if not self._is_enabled:
            return
        if self._task != (task, total) or done < self._bar.n:
            if self._bar is not None:
                self._bar.close()
            # tqdm.auto warns in a notebook that lacks ipywidgets.
            module = import_module("tqdm.auto" if find_spec("ipywidgets") else "tqdm")
            self._bar = module.tqdm(desc=task, total=total, initial=done, leave=False)
            self._task = task, total
        self._bar.set_postfix_str(detail, refresh=False)
        self._bar.update(done - self._bar.n)
        if done >= total:
            self._bar.close()
            self._task = None


SILENT = Reporter()
PROGRESS_BAR = ProgressBar()


def track_progress[Item](
    items: Iterable[Item], costs: Sequence[float], task: str, reporter: Reporter
) -> Iterator[Item]:
    """Yield `items` and report each. After the first seconds, report the remaining time once.

    `costs` has one number for each item, which is proportional to its time.
    """
    start_time, is_estimated = time.monotonic(), False
    for count, item in enumerate(items, 1):
        seconds = time.monotonic() - start_time
        if not is_estimated and seconds >= _SECONDS_BEFORE_ESTIMATE and count < len(costs):
            remaining_seconds = seconds * sum(costs[count:]) / sum(costs[:count])
            reporter.note(f"{task} will take about {format_seconds(remaining_seconds)} more.")
            is_estimated = True
        reporter.advance(task, count, len(costs))
        yield item


def format_bytes(count: float) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:.1f} MB"


def format_seconds(seconds: float) -> str:
    if seconds < 90:
        return f"{max(1, round(seconds))} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"
