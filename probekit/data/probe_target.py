"""The definition of a quantity that a probe decodes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, Self

import numpy as np
from numpy.typing import ArrayLike
from pydantic import model_validator

from probekit.config import Config
from probekit.data.tables import Floats, Table
from probekit.errors import ProbekitError, check_type

Level = Literal["table", "variable", "cell", "pair"]
Kind = Literal["categorical", "continuous"]


class TargetInfo(Config):
    """What a probe and a run's files need to know about a target, without its code.

    Attributes:
        level: What has one value: a table, a variable, a cell or a pair.
        kind: Whether the values are categorical or continuous.
        classes: The names of a categorical target's classes.
        is_graph: Marks the built-in functions of the true graph, which have graph metrics.
        code: The digest of a user's target.
    """

    level: Level
    kind: Kind
    classes: tuple[str, ...] = ()
    is_graph: bool = False
    code: str | None = None

    @model_validator(mode="after")
    def _validate_classes(self) -> Self:
        if self.kind == "continuous" and self.classes:
            raise ValueError("a continuous target has no `classes`")
        if self.kind == "categorical" and not 2 <= len(set(self.classes)) == len(self.classes):
            raise ValueError("a categorical target needs 2 or more distinct `classes`")
        return self

    @property
    def output_count(self) -> int:
        """A probe's outputs per entry: one value, one logit for two classes, or one per class."""
        return len(self.classes) if len(self.classes) > 2 else 1

    def get_shape(self, row_count: int, variable_count: int) -> tuple[int, ...]:
        """Return the shape of one table's target values."""
        return {
            "table": (),
            "variable": (variable_count,),
            "cell": (row_count, variable_count),
            "pair": (variable_count, variable_count),
        }[self.level]

    def get_output_shape(self, row_count: int, variable_count: int) -> tuple[int, ...]:
        """Return the shape of a probe's output for one table."""
        class_axis = (self.output_count,) if self.output_count > 1 else ()
        return self.get_shape(row_count, variable_count) + class_axis


GRAPH_INFO = TargetInfo(level="pair", kind="categorical", classes=("0", "1"), is_graph=True)


@dataclass(frozen=True, eq=False)
class Target:
    """A quantity to decode from a table's activations.

    Args:
        level: `compute` returns a scalar for `table`, [variables] for `variable`,
            [rows, variables] for `cell`, or [variables, variables] for `pair`.
        kind: `continuous` trains on the squared error, and `categorical` on the cross-entropy.
        compute: A pure function of a `Table`. It returns numbers, or for a categorical target the
            indices or names of classes. NaN entries and a pair target's diagonal are ignored.
        classes: The number or the names of a categorical target's classes. The default is 2.
        name: For the run's directory and reports.

    Raises:
        ProbekitError: If an argument is invalid.
    """

    level: Level
    kind: Kind
    compute: Callable[[Table], ArrayLike]
    classes: int | Sequence[str] | None = None
    name: str = "custom"

    def __post_init__(self) -> None:
        check_type("compute", self.compute, Callable)
        check_type("name", self.name, str)
        _ = self.info

    @cached_property
    def info(self) -> TargetInfo:
        classes = 2 * (self.kind == "categorical") if self.classes is None else self.classes
        names = tuple(map(str, range(classes))) if isinstance(classes, int) else classes
        return TargetInfo(level=self.level, kind=self.kind, classes=names)

    def evaluate(self, table: Table) -> Floats:
        """Return the validated values or class indices of `table`, with NaN for ignored entries.

        Raises:
            ProbekitError: If `compute` returns another shape, an infinity or an unknown class.
        """
        raw, classes = np.asarray(self.compute(table)), self.info.classes
        subject = f"`compute` of the target {self.name} returned"
        if raw.dtype.kind == "U" and set(raw.flat) <= set(classes):
            raw = (raw[..., None] == np.array(classes)).argmax(-1)
        expected = f"indices or names of {classes}" if classes else "finite numbers"
        if raw.dtype.kind not in "biuf":
            raise ProbekitError(f"{subject} {raw.ravel()[:3].tolist()}; expected {expected}.")
        if raw.shape != (shape := self.info.get_shape(*table.shape)):
            raise ProbekitError(
                f"{subject} shape {raw.shape}; expected {shape} for one value per {self.level}."
            )
        values = np.array(raw, dtype=np.float64)
        if self.level == "pair":
            np.fill_diagonal(values, np.nan)
        is_valid = np.isin(values, range(len(classes))) if classes else np.isfinite(values)
        if (invalid := values[~is_valid & ~np.isnan(values)]).size:
            raise ProbekitError(f"{subject} {invalid[0]}; expected {expected}, or NaN.")
        return values
