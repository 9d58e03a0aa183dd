"""Draw the tensors of a trace."""

from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib.figure import Figure
from torch import Tensor

from probekit.errors import ProbekitError
from probekit.models.hook_points import HookPoint

if TYPE_CHECKING:
    from probekit.models.trace import Recording


def _label_tokens(recording: Recording, count: int) -> list[str]:
    if count == 1:
        return ["<row>"]
    labels = [", ".join(map(str, group)) for group in recording.task.tokens]
    return (labels + ["<class>"] * count)[:count]


def _compute_deviations(cells_RTW: Tensor) -> Tensor:
    """Return each token's distance [R, T] from its mean over rows."""
    return (cells_RTW - cells_RTW.mean(0)).norm(dim=-1)


def plot_recording(recording: Recording, name: str | None) -> Figure:
    """See `Recording.plot`."""
    first_row = recording.task.train_rows.start
    panels: dict[str, Any]
    columns: list[str] | None = None
    if name is None:
        spreads = {
            key: _compute_deviations(cells[first_row:].float()).mean(0).cpu().numpy()
            for key, cells in recording.items()
            if not HookPoint.parse(key).weights
        }
        if not spreads:
            raise ProbekitError("The trace has only attention weights. Pass one as `name`.")
        columns, unit = list(spreads), "variation over rows"
        labels = _label_tokens(recording, max(map(len, spreads.values())))
        if len(labels) > 1 and min(map(len, spreads.values())) == 1:
            labels.append("<row>")
        matrix = np.full((len(labels), len(spreads)), np.nan)
        for index, spread in enumerate(spreads.values()):
            matrix[slice(-1, None) if len(spread) == 1 else slice(len(spread)), index] = spread
        panels, x_label = {"": matrix}, "hook point"
    elif (point := HookPoint.parse(name)).weights:
        weights_HTK = recording[name][first_row:].float().mean(0).cpu().numpy()
        panels = {f"head {head}": weights for head, weights in enumerate(weights_HTK)}
        labels, unit = _label_tokens(recording, weights_HTK.shape[1]), "mean attention weight"
        is_by_row = point.part == "row_attention"
        columns, x_label = (None, "attended row") if is_by_row else (labels, "attended token")
    else:
        deviations_TR = _compute_deviations(recording[name][first_row:].float()).T.cpu().numpy()
        panels, labels = {"": deviations_TR}, _label_tokens(recording, len(deviations_TR))
        x_label, unit = "row", "distance from the token's mean over rows"

    figure = Figure(figsize=(5 + 2.8 * len(panels), 3.6 + 0.16 * len(labels)), layout="constrained")
    figure.suptitle(f"{name or 'Activations'} of {recording.title}", parse_math=False)
    (all_axes,) = figure.subplots(1, len(panels), sharey=True, squeeze=False)
    maximum = max(np.nanmax(matrix) for matrix in panels.values())
    for axes, (title, values) in zip(all_axes, panels.items(), strict=True):
        image = axes.imshow(values, aspect="auto", vmin=0, vmax=maximum, interpolation="nearest")
        axes.set(title=title, xlabel=x_label)
        axes.set_yticks(range(len(labels)), labels, parse_math=False)
        if columns:
            axes.set_xticks(range(len(columns)), columns, rotation=90, parse_math=False)
    figure.colorbar(image, ax=all_axes, label=unit)
    return figure
