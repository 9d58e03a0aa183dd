"""The record of a pretraining directory."""

from pathlib import Path
from typing import ClassVar, Literal

from pydantic import (
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from probekit.activations.manifest import PriorName
from probekit.config import Record

MODEL_FILE = "model.ckpt"
ObjectiveName = Literal["label", "masked", "joint"]
_CHECKPOINT_FRACTIONS = (0, 1 / 64, 1 / 32, 1 / 16, 1 / 8, 1 / 4, 1 / 2, 3 / 4)  # of the steps


class PretrainingConfig(Record):
    """The defaults are the recipe of `mini`.

    Attributes:
        objective: `label` predicts a binned variable in test rows, `masked` predicts hidden cells,
            and `joint` sums both losses.
        prior: `paper` draws the paper's tables, and `wide` adds those of the wide prior.
        batch_size: The tables in a step. Except for label tasks of the paper's prior, it counts
            tables of 3,000 tokens, so a step has more small tables or fewer large ones.
        masked_layers: The layers whose tokens predict the hidden cells. The default is the last.
            Masked tables do not run through the blocks after them.
    """

    FILE: ClassVar[str] = "pretraining.json"
    KIND: ClassVar[str] = "pretraining directory"
    V1_FIELDS = "format_version width layers heads steps batch_size learning_rate seed"

    width: int = Field(64, ge=4, le=1024)
    layers: int = Field(12, ge=1, le=48)
    heads: PositiveInt = 2
    steps: int = Field(7_000, ge=1, le=10_000_000)
    batch_size: int = Field(8, ge=1, le=4096)
    learning_rate: PositiveFloat = 1e-3
    seed: NonNegativeInt = 0
    objective: ObjectiveName = "label"
    prior: PriorName = "paper"
    masked_layers: tuple[PositiveInt, ...] = ()

    @model_validator(mode="after")
    def _validate_shape(self) -> PretrainingConfig:
        if self.width % self.heads:
            raise ValueError(f"`width={self.width}` must be a multiple of `heads={self.heads}`")
        if max(self.masked_layers, default=0) > self.layers:
            raise ValueError(f"`masked_layers` must be from 1-{self.layers}")
        return self

    def checkpoints(self, directory: Path) -> dict[int, Path]:
        """Return the files that hold the network, by the number of steps taken."""
        steps = sorted({int(fraction * self.steps) for fraction in _CHECKPOINT_FRACTIONS})
        paths = {step: directory / "checkpoints" / f"step-{step:06}.ckpt" for step in steps}
        return paths | {self.steps: directory / MODEL_FILE}
