"""The interface between a model's outputs and the trainer."""

from typing import Any

from torch import Tensor, nn


class Objective(nn.Module):
    """A loss, with any state that it keeps in buffers.

    `compute_loss` and `observe` may run in a CUDA graph, so they must not synchronize.
    """

    metric_names: tuple[str, ...] = ("loss",)

    def compute_loss(self, outputs: Any, batch: Any) -> tuple[Tensor, Tensor]:
        """Return this batch's terms of the step's loss and of its `metric_names`.

        A step can have several batches, on several processes. Their terms are summed.
        """
        raise NotImplementedError

    def observe(self, metrics: Tensor) -> None:
        """Update the state from the metrics of a whole step."""

    def finish_step(self, step: int) -> None:
        """Update the state on a schedule. This runs outside any graph."""
