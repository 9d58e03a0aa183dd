"""What caches and runs record about an encoder."""

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Literal

from probekit.config import Config
from probekit.data.labels import Label as Label
from probekit.errors import ProbekitError

Compute = Literal["float32", "tf32", "float16", "bfloat16"]
UNTRAINED = "untrained:"
OFFICIAL = "tabpfn-v2"
RAW_DEPTH = 12
IN_MEMORY = "in-memory:"  # with a digest, the spec of an encoder that has no importable name
# What a model may lack. These strings are stored, and appear in messages.
PREDICTIONS = "predictions"
INNER_POINTS = "hook points inside its blocks"
RESIDUAL_BLOCKS = "blocks that keep the shape of their input"
V2_BLOCKS = "blocks of the TabPFN v2 family"
ENCODER_VARIABLE = "PROBEKIT_ENCODER"
PREPROCESSING_VERSION = 1  # raise it when the same table would reach the model differently


class EncoderInfo(Config):
    """`spec` loads the encoder again, `name` goes on figures, and `weights` is their digest.

    Attributes:
        width: Of layer 0. `widths` has that of every layer, if they differ.
        row_layers: The layers with one token per row, [B, R, 1, W].
        lacks: Any of `PREDICTIONS`, `INNER_POINTS`, `RESIDUAL_BLOCKS` and `V2_BLOCKS`.
    """

    V1_FIELDS = "name spec weights width depth"

    name: str
    spec: str
    weights: str
    width: int
    depth: int
    widths: tuple[int, ...] = ()
    row_layers: tuple[int, ...] = ()
    lacks: tuple[str, ...] = ()

    def get_width(self, layer: int) -> int:
        return self.widths[layer] if self.widths else self.width

    @property
    def slug(self) -> str:
        return slug(self.name)


class Precision(Config):
    """The blocks' number format, and the error of each format that was measured."""

    compute: Compute = "float32"
    bfloat16_error: float | None = None
    float16_error: float | None = None
    tf32_error: float | None = None


def get_default_spec() -> str:
    return os.environ.get(ENCODER_VARIABLE) or OFFICIAL


def split_control(spec: str) -> tuple[str, str]:
    """Return the prefix of a random or untrained control, in its shortest form, and the rest."""
    if spec.startswith(UNTRAINED):
        return UNTRAINED, spec.removeprefix(UNTRAINED)
    if random := re.fullmatch(r"random(?:-(\d+))?:(.+)", spec):
        seed = int(random[1] or 0)
        return f"random-{seed}:" if seed else "random:", random[2]
    return "", spec


def get_control_seed(prefix: str) -> int | None:
    """Return the seed in a prefix from `split_control`, or None for `untrained:`."""
    return None if prefix == UNTRAINED else int(prefix[len("random-") : -1] or 0)


def is_control(spec: str) -> bool:
    return spec.partition(":")[0] == "raw" or bool(split_control(spec)[0])


def matches_spec(info: EncoderInfo, spec: str) -> bool:
    """Return whether `spec` names this encoder. Its weights are compared when it is loaded."""
    prefix, rest = split_control(spec)
    same_file = info.spec == prefix + str(Path(rest).expanduser().absolute())
    return same_file or info.spec == spec or (spec == "raw" and info.spec.startswith("raw:"))


def slug(name: str) -> str:
    """A form of the name that is safe in paths and shell commands."""
    return re.sub(r"[^A-Za-z0-9]+", "-", name).strip("-")


def parse_layers(text: str) -> tuple[int, ...]:
    """`0-3,6` is layers 0, 1, 2, 3 and 6."""
    layers: set[int] = set()
    for part in text.split(","):
        match = re.fullmatch(r"\s*(\d{1,3})\s*(?:-\s*(\d{1,3})\s*)?", part, re.ASCII)
        span = range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0)
        if not span:
            raise ProbekitError(f"Cannot read {text!r} as layers. Write them as 6, 0-12 or 0,4-6.")
        layers.update(span)
    return tuple(sorted(layers))


def format_layers(layers: Iterable[int]) -> str:
    """The inverse of `parse_layers`."""
    selected = set(layers)
    starts = sorted(layer for layer in selected if layer - 1 not in selected)
    ends = sorted(layer for layer in selected if layer + 1 not in selected)
    return ",".join(f"{a}" if a == b else f"{a}-{b}" for a, b in zip(starts, ends, strict=True))
