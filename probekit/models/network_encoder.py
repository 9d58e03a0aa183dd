"""The interface of an adapter that has a network, and can therefore run one task at a time."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from probekit.models.base import Encoder
from probekit.models.hooks import HookRunner
from probekit.models.inputs import ModelInput, TokenColumns
from probekit.models.metadata import EncoderInfo
from probekit.models.sites import Sites


class NetworkEncoder(Encoder):
    """What `HookedModel` requires of an adapter.

    Attributes:
        network: The model's own module.
        head_layers: The layers to which the model's head can be applied.
        max_classes: A classifier's limit, if it is known.
        criterion: A regressor's distribution over buckets. It is None for a classifier.
        thinking_row_count: The number of learned rows before a task's own.
    """

    head_layers: range
    max_classes: int | None = None
    thinking_row_count = 0

    def __init__(self, info: EncoderInfo, network: Any, sites: Sites, device: torch.device) -> None:
        super().__init__(info, device)
        self.network, self.sites = network, sites
        self.criterion: Any = getattr(network, "criterion", None)

    def list_hook_points(self) -> list[str]:
        return [point.name for point in self.sites]

    @abstractmethod
    def pack_columns(
        self, values_RV: Tensor, flags_RV: Tensor | None, *, grouped: bool
    ) -> tuple[Tensor, TokenColumns]:
        """Return the network's input [R, C], and the variables in each of its tokens.

        `flags_RV` is None in a prediction task.
        """

    @abstractmethod
    def run_task(
        self, task: ModelInput, runner: HookRunner, known_layers: Sequence[Tensor] = ()
    ) -> Tensor | None:
        """Fill `runner.recorded`, and return the logits if the pass happened to compute them.

        `known_layers` are unedited layers from 0 on, [R, T, W], that need not be computed again.
        """

    def cache_training_rows(self, tasks: Sequence[ModelInput]) -> Sequence[ModelInput]:
        """Return tasks with the same logits that compute only their test rows, or else `tasks`.

        It applies to tasks with equal training rows. Their traces have no training rows, and no
        keys, values or weights of row attention.
        """
        return tasks

    @abstractmethod
    def decode(self, task: ModelInput, cells_RTW: Tensor) -> Tensor:
        """Apply the model's head to one of `head_layers`. Return logits [test rows, outputs]."""
