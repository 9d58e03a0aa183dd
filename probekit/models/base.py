"""The interface of a model adapter."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import groupby
from numbers import Integral
from typing import Self

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from probekit.data.batch import TableBatch, move_to_device, select_tables
from probekit.data.labels import Label
from probekit.data.tables import validate_arrays
from probekit.devices import MEMORY_VARIABLE, get_memory_budget
from probekit.errors import ProbekitError
from probekit.models.columns import convert_columns, fill_missing
from probekit.models.edits import Edit, validate_edits
from probekit.models.hook_points import OUTPUT, HookPoint, expand_patterns
from probekit.models.hooks import HookRunner
from probekit.models.metadata import EncoderInfo, Precision
from probekit.parallel import count_workers, parallel_map

_WORKING_COPIES = 4  # of one layer's activations, at least, while a block runs
_CPU_PASS_BYTES = 1 << 20  # of one layer, so that a pass stays in the core's cache
type _Pass[Key] = tuple[int, int, TableBatch, Sequence[Key]]  # workers, request index, request


class Encoder(ABC):
    """A frozen model that gives every cell of a table, or every row, one token at each layer.

    A subclass implements `run`. Token j is variable j, and a target token that stands for no
    variable comes last.

    Attributes:
        stages: The groups of consecutive layers whose blocks can be skipped, repeated or swapped.
        accepts_missing: Whether `run` takes NaN. Otherwise a missing cell gets its column's mean.
        missing_category: The code of a missing cell in a categorical column.
        is_thread_safe: Whether concurrent passes are useful.
        chooses_precision: Whether the precision `auto` may be a reduced format.
    """

    stages: Sequence[Sequence[int]] = ()
    accepts_missing = is_thread_safe = chooses_precision = True
    missing_category = math.nan

    def __init__(self, info: EncoderInfo, device: torch.device) -> None:
        self.info = info
        self.device = device
        self.precision = Precision()
        self.is_compiled = False

    def __repr__(self) -> str:
        info = self.info
        widths = " and ".join(map(str, dict.fromkeys(info.widths or [info.width])))
        details = f"layers 0-{info.depth}, width {widths}, {self.device}"
        return f"<{type(self).__name__} {info.name}: {details}>"

    @abstractmethod
    def run(self, batch: TableBatch, runner: HookRunner) -> None:
        """Run the model as far as `runner.points` require, and fill `runner.recorded`.

        Several threads may call this at once.
        """

    def validate_point(self, point: HookPoint) -> HookPoint:
        """Return `point`, or raise `ProbekitError` if the model does not have it."""
        if not (point.is_output and 0 <= point.layer <= self.info.depth):
            self.expand_hook_points(point.name)
        return point

    def validate_edits(self, edits: Sequence[Edit]) -> None:
        """Raise `ProbekitError` unless the model can apply all of these edits in one pass."""
        validate_edits(edits, self.validate_point, self.stages)

    def list_hook_points(self) -> list[str]:
        """Return the name of every hook point, in the order in which the model computes them."""
        return [f"{layer}.{OUTPUT}" for layer in range(self.info.depth + 1)]

    def expand_hook_points(self, patterns: str | int | Iterable[str | int]) -> list[str]:
        """Return the distinct hook points that match any pattern, in the model's order.

        Args:
            patterns: Names, layer indices or globs, as a list or separated by commas. `*` matches
                within one component of a name, as in `*.mlp` or `3.*`, and `3.**` at any depth.

        Raises:
            ProbekitError: If there is no pattern, or one matches nothing.
        """
        return expand_patterns(patterns, self.list_hook_points(), self.info.name)

    def configure(self, precision: Precision, *, is_compiled: bool = False) -> Self:
        """Return an encoder that shares these weights, in another precision or compiled."""
        encoder = copy.copy(self)
        encoder.precision, encoder.is_compiled = precision, is_compiled
        return encoder

    @torch.no_grad()
    def capture[Key: int | str](
        self, batch: TableBatch, hook_points: Sequence[Key], edits: Sequence[Edit] = ()
    ) -> dict[Key, Tensor]:
        """Run one forward pass, which ends after the last requested hook point.

        Args:
            batch: Tables on this encoder's device.
            hook_points: Names such as `"3.mlp"`. The integer 6 means `"6.output"`.
            edits: Changes to apply to each table during the pass.

        Returns:
            Float32 [B, R, T, W] for each element of `hook_points`. T is 1 in a layer with one token
            per row. Attention weights are [B, R, H, T, keys].

        Raises:
            ProbekitError: For a point or edit that the model lacks, or a point in a skipped block.
        """
        points = {key: self.validate_point(HookPoint.parse(key)) for key in hook_points}
        if edits:
            self.validate_edits(edits)
        runner = HookRunner(points.values(), edits)
        self.run(batch, runner)
        if missing := [point for point in points.values() if point not in runner.recorded]:
            raise ProbekitError(
                f"{missing[0].name} was not computed, because its block did not run."
            )
        return {key: runner.recorded[point].float() for key, point in points.items()}

    def map_captures[Key: int | str, Result](
        self,
        function: Callable[[dict[Key, Tensor]], Result],
        requests: Iterable[tuple[TableBatch, Sequence[Key]]],
        edits: Sequence[Edit] = (),
    ) -> Iterator[tuple[int, Result]]:
        """Split each (batch, hook points) into passes that fit the memory budget, and run them.

        On a CPU the passes run in parallel. Only a few are in memory at a time.

        Yields:
            For each pass in order, its request's index and `function` of its `capture`. The
            function runs on the pass's thread, where it does not compete with the other passes.
        """
        is_inference = torch.is_inference_mode_enabled()  # worker threads do not inherit it

        def split_passes() -> Iterator[_Pass[Key]]:
            for index, (batch, layers) in enumerate(requests):
                workers, size = self._plan_passes(batch, layers)
                for start in range(0, len(batch.values), size):
                    yield workers, index, select_tables(batch, slice(start, start + size)), layers

        def run_pass(item: _Pass[Key]) -> tuple[int, Result]:
            _, index, batch, layers = item
            with torch.inference_mode(is_inference):
                captured = self.capture(move_to_device(batch, self.device), layers, edits)
                return index, function(captured)

        for workers, passes in groupby(split_passes(), lambda item: item[0]):
            yield from parallel_map(run_pass, passes, workers)

    def encode[Key: int | str](
        self, requests: Iterable[tuple[TableBatch, Sequence[Key]]], edits: Sequence[Edit] = ()
    ) -> Iterator[dict[Key, Tensor]]:
        """Yield the `capture` of each (batch, hook points), joined from `map_captures`."""
        results = self.map_captures(lambda captured: captured, requests, edits)
        for _, group in groupby(results, lambda result: result[0]):
            parts = [captured for _, captured in group]
            if len(parts) == 1:
                yield parts[0]
            else:
                yield {key: torch.cat([part.pop(key) for part in parts]) for key in list(parts[0])}

    def activations(
        self,
        values: ArrayLike,
        intervened: ArrayLike | None = None,
        layers: Iterable[int] | None = None,
        *,
        label: Label = "constant",
    ) -> dict[int, Tensor]:
        """Encode raw tables.

        Args:
            values: Numbers [..., rows, variables], or a DataFrame. It may have missing cells, and
                a single table may have categories.
            intervened: 0/1 flags of the same shape. The default is no intervention.
            layers: Layer 0 is the embedding, and layer k is block k's output. The default is all.
            label: The label that the model is given for each row.

        Returns:
            Float32 [..., rows, variables, width] for each layer, or [..., rows, 1, width] for a
            layer with one token per row.

        Raises:
            ProbekitError: For invalid arrays or layers, or a table beyond the memory budget.
        """
        numbers, is_missing = fill_missing(convert_columns(values, self.missing_category))
        numbers, flags = validate_arrays(numbers, intervened)
        shape = numbers.shape
        numbers, flags = numbers.reshape(-1, *shape[-2:]), flags.reshape(-1, *shape[-2:])
        batch = TableBatch.from_arrays(numbers, flags, label)
        if self.accepts_missing:
            batch.values[torch.tensor(is_missing.reshape(numbers.shape))] = math.nan
        keys = self.validate_layers(layers)
        if self._plan_passes(batch, keys)[1] >= len(numbers):  # a single pass gets every core
            captured = self.capture(move_to_device(batch, self.device), keys)
        else:
            (captured,) = self.encode([(batch, keys)])
        return {
            layer: cells[:, :, : shape[-1]].view(*shape[:-1], -1, cells.shape[-1])
            for layer, cells in captured.items()
        }

    def validate_layers(self, layers: Iterable[int] | None) -> tuple[int, ...]:
        """Return the sorted distinct layers, or all for None. Raise `ProbekitError` otherwise."""
        available = range(self.info.depth + 1)
        if layers is None:
            return tuple(available)
        requested = list(layers) if isinstance(layers, Iterable) else []
        if not requested or not all(isinstance(n, Integral) and n in available for n in requested):
            raise ProbekitError(
                f"{self.info.name} has layers 0-{self.info.depth}, so it cannot give "
                f"{requested or layers}. Request a list of one or more layers in that range."
            )
        return tuple(sorted(set(map(int, requested))))

    def count_elements(self, point: HookPoint, row_count: int, variable_count: int) -> int:
        """Return the size of one table's tensor at `point`, to plan memory."""
        return row_count * (variable_count + 1) * self.info.width

    def _plan_passes(self, batch: TableBatch, keys: Sequence[int | str]) -> tuple[int, int]:
        """Return the number of concurrent passes, and the tables in each."""
        _, row_count, variable_count = batch.values.shape
        points = [self.validate_point(HookPoint.parse(key)) for key in (0, self.info.depth, *keys)]
        sizes = [4 * self.count_elements(point, row_count, variable_count) for point in points]
        layer_bytes, layer_count = max(sizes), len(keys)
        table_bytes = sum(sizes[2:]) + layer_bytes * _WORKING_COPIES
        if not (capacity := int(get_memory_budget(self.device) // table_bytes)):
            raise ProbekitError(
                f"{layer_count} layers of a table with {row_count:,} rows and {variable_count} "
                f"variables need {table_bytes / 1e9:.1f} GB. Request fewer layers or rows, "
                f"or set {MEMORY_VARIABLE}={math.ceil(table_bytes / 1e9)}."
            )
        if self.device.type != "cpu":
            return 1, capacity
        workers = min(count_workers(self.device), capacity) if self.is_thread_safe else 1
        limits = capacity // workers, len(batch.values) // workers, _CPU_PASS_BYTES // layer_bytes
        return workers, max(1, min(limits))
