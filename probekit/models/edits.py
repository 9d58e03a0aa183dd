"""Changes to make at a hook point. Each takes `tokens=` and `rows=` to restrict it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from probekit.errors import ProbekitError, check_type
from probekit.models.hook_points import HookPoint
from probekit.models.metadata import format_layers

IndexSelection = slice | Sequence[int] | None  # None is all
TokenSelection = IndexSelection | Sequence[str]  # a string is every token with that column


@dataclass(frozen=True, eq=False)
class Edit:
    """A change to a forward pass. The functions of this module create the common ones.

    Attributes:
        name: The hook point.
        change: `change(cells, index)` gives new values for `cells[index]`, [rows, tokens, width].
        tokens: Token indices, a slice or column names. None is all.
        rows: Row indices or a slice. None is all.
        schedule: For each layer whose block is replaced, the blocks that run instead.
    """

    name: str
    change: Callable[[Tensor, tuple[Tensor, Tensor]], Tensor] | None = field(repr=False)
    tokens: TokenSelection = None
    rows: IndexSelection = None
    schedule: Mapping[int, tuple[int, ...]] = field(default_factory=dict)

    @property
    def point(self) -> HookPoint:
        return HookPoint.parse(self.name)

    def resolve_columns(self, find_tokens: Callable[..., list[int]]) -> Edit:
        """Return this edit with the column names in `tokens` replaced by `find_tokens(*names)`."""
        names = [self.tokens] if isinstance(self.tokens, str) else self.tokens
        if isinstance(names, list | tuple) and any(isinstance(name, str) for name in names):
            return replace(self, tokens=find_tokens(*names))
        return self

    def apply(self, cells_RTW: Tensor) -> Tensor:
        """Return an edited copy. Raise `ProbekitError` if `rows` or `tokens` is out of range."""
        assert self.change is not None
        try:
            rows, tokens = (
                torch.arange(size, device=cells_RTW.device)[
                    slice(None) if selection is None else selection  # type: ignore[index]
                ]
                for size, selection in zip(cells_RTW.shape, (self.rows, self.tokens), strict=False)
            )
        except (IndexError, TypeError, ValueError) as error:
            raise ProbekitError(
                f"{self.name} has {len(cells_RTW)} rows and {cells_RTW.shape[1]} tokens, "
                f"so it cannot take `rows={self.rows}` and `tokens={self.tokens}`."
            ) from error
        index, edited = (rows.reshape(-1, 1), tokens.reshape(-1)), cells_RTW.clone()
        edited[index] = self.change(cells_RTW, index).to(edited)
        return edited


def zero(name: str, *, tokens: TokenSelection = None, rows: IndexSelection = None) -> Edit:
    """Replace the cells by zeros.

    Args:
        name: The hook point, such as `3.mlp`.
        tokens: Token indices, a slice or column names. The default is all.
        rows: Row indices or a slice. The default is all.
    """
    return Edit(name, lambda cells, _: cells.new_zeros(()), tokens, rows)


def mean(name: str, *, tokens: TokenSelection = None, rows: IndexSelection = None) -> Edit:
    """Give each token its mean over the selected rows.

    Args:
        name: The hook point, such as `3.mlp`.
        tokens: Token indices, a slice or column names. The default is all.
        rows: Row indices or a slice. The default is all.
    """
    return Edit(name, lambda cells, index: cells[index].mean(0), tokens, rows)


def resample(
    name: str, *, tokens: TokenSelection = None, rows: IndexSelection = None, seed: int = 0
) -> Edit:
    """Give each of the selected rows the tokens of another one of them.

    Args:
        name: The hook point, such as `3.mlp`.
        tokens: Token indices, a slice or column names. The default is all.
        rows: Row indices or a slice. The default is all.
        seed: Seeds the permutation of the rows.
    """

    def change(cells: Tensor, index: tuple[Tensor, Tensor]) -> Tensor:
        cycle = torch.randperm(len(index[0]), generator=torch.Generator().manual_seed(seed))
        return cells[index][cycle.roll(1)[cycle.argsort()]]

    return Edit(name, change, tokens, rows)


def patch(
    name: str,
    donor: Mapping[str, Tensor],
    *,
    tokens: TokenSelection = None,
    rows: IndexSelection = None,
) -> Edit:
    """Take the cells from the trace of another task of the same shape.

    Args:
        name: The hook point, such as `3.mlp`.
        donor: A trace that has `name`, as [rows, tokens, width].
        tokens: Token indices, a slice or column names. The default is all.
        rows: Row indices or a slice. The default is all.

    Raises:
        ProbekitError: If `donor` lacks `name`, or during the pass if its shape differs.
    """
    if name not in donor:
        raise ProbekitError(f"The donor has no {name}. Record it with run(task, points).")
    donor_cells = donor[name]

    def change(cells: Tensor, index: tuple[Tensor, Tensor]) -> Tensor:
        if donor_cells.shape != cells.shape:
            raise ProbekitError(
                f"The donor has shape {tuple(donor_cells.shape)} at {name}, "
                f"not {tuple(cells.shape)}. Give it as many rows and columns."
            )
        return donor_cells.to(cells.device)[index]

    return Edit(name, change, tokens, rows)


def erase(
    name: str,
    subspace: Tensor | Callable[[Tensor], Tensor],
    *,
    center: Tensor | float = 0.0,
    tokens: TokenSelection = None,
    rows: IndexSelection = None,
) -> Edit:
    """Remove a subspace from the selected tokens.

    Args:
        name: The hook point, such as `3.mlp`.
        subspace: Directions [count, width] to project out, or a function of [rows, tokens, width]
            such as a LEACE eraser.
        center: The point [width] about which the directions are projected out.
        tokens: Token indices, a slice or column names. The default is all.
        rows: Row indices or a slice. The default is all.
    """

    def change(cells: Tensor, index: tuple[Tensor, Tensor]) -> Tensor:
        selected = cells[index]
        if callable(subspace):
            return subspace(selected)
        directions = torch.atleast_2d(subspace).to(cells)
        deviations = (selected - center).to(cells)
        return selected - deviations @ torch.linalg.pinv(directions) @ directions

    return Edit(name, change, tokens, rows)


def steer(
    name: str,
    vector: Tensor,
    *,
    scale: float = 1.0,
    tokens: TokenSelection = None,
    rows: IndexSelection = None,
) -> Edit:
    """Add `scale * vector` to the selected tokens.

    Args:
        name: The hook point, such as `3.mlp`.
        vector: [width], or any shape that broadcasts to the selected [rows, tokens, width].
        scale: The factor on `vector`.
        tokens: Token indices, a slice or column names. The default is all.
        rows: Row indices or a slice. The default is all.

    Raises:
        ProbekitError: During the pass, if `vector` does not broadcast.
    """

    def change(cells: Tensor, index: tuple[Tensor, Tensor]) -> Tensor:
        selected, offset = cells[index], torch.as_tensor(vector).to(cells)
        try:
            return selected + scale * offset.expand_as(selected)
        except RuntimeError as error:
            raise ProbekitError(
                f"`vector` has shape {list(offset.shape)}, which does not broadcast to "
                f"{list(selected.shape)} at {name}."
            ) from error

    return Edit(name, change, tokens, rows)


def _reschedule(schedule: dict[int, tuple[int, ...]]) -> Edit:
    if min(schedule) < 1:
        raise ProbekitError("Layer 0 is the embedding, and has no block. Choose 1 or more.")
    return Edit(HookPoint(min(schedule)).name, None, schedule=schedule)


def skip(layer: int) -> Edit:
    """Pass the input of block `layer` on as its output.

    Raises:
        ProbekitError: If `layer` is below 1. Layer 0 has no block.
    """
    return _reschedule({layer: ()})


def repeat(layer: int) -> Edit:
    """Run block `layer` twice.

    Raises:
        ProbekitError: If `layer` is below 1. Layer 0 has no block.
    """
    return _reschedule({layer: (layer, layer)})


def swap(first: int, second: int) -> Edit:
    """Exchange two blocks of one stage. Points inside a block keep that block's number.

    Raises:
        ProbekitError: If `first` or `second` is below 1. Layer 0 has no block.
    """
    return _reschedule({first: (second,), second: (first,)})


def validate_edits(
    edits: Sequence[Edit],
    validate_point: Callable[[HookPoint], object],
    stages: Sequence[Sequence[int]],
) -> None:
    """Raise `ProbekitError` unless a model with these points and `stages` can apply `edits`."""
    replaced_layers: set[int] = set()
    for edit in edits:
        check_type("edits", edit, Edit)
        validate_point(edit.point)
        if edit.point.weights:
            raise ProbekitError(f"{edit.name} cannot be edited. Edit its queries, keys or heads.")
        layers = set(edit.schedule)
        if layers and not any(layers <= set(stage) for stage in stages):
            raise ProbekitError(
                f"Cannot skip, repeat or swap layer {format_layers(layers)}. Choose blocks within "
                f"one stage: {'; '.join(map(format_layers, stages)) or 'this model has none'}."
            )
        if shared := layers & replaced_layers:
            raise ProbekitError(f"Two edits skip, repeat or swap layer {min(shared)}. Remove one.")
        replaced_layers |= layers
