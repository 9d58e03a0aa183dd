"""The names of the tensors in a network that can be recorded and edited."""

import re
from collections.abc import Iterable, Sequence
from pathlib import PurePosixPath
from typing import NamedTuple

from probekit.errors import ProbekitError

OUTPUT, WEIGHTS = "output", "weights"
_NAME = re.compile(r"(\d{1,3})\.([A-Za-z_]\w*)(?:\.(\w+))?", re.ASCII)


class HookPoint(NamedTuple):
    """`3.mlp` is what block 3's MLP adds to each token, and `3.output` is layer 3.

    `detail` names a tensor inside the part, as in `3.mlp.neurons` or `3.row_attention.head0`.
    """

    layer: int
    part: str = OUTPUT
    detail: str = ""

    @classmethod
    def parse(cls, name: str | int) -> HookPoint:
        """Parse a name. An integer is that layer's output."""
        if isinstance(name, int):
            return cls(name, OUTPUT, "")
        if not (match := _NAME.fullmatch(str(name))):
            raise ProbekitError(
                f"There is no hook point {name!r}. Write LAYER.PART, such as 3.{OUTPUT} or 3.mlp."
            )
        return cls(int(match[1]), match[2], match[3] or "")

    @property
    def name(self) -> str:
        """The inverse of `parse`."""
        return f"{self.layer}.{self.part}" + (f".{self.detail}" if self.detail else "")

    @property
    def is_output(self) -> bool:
        return self.part == OUTPUT and not self.detail

    @property
    def weights(self) -> bool:
        """Whether these are attention weights, which have an axis of heads before the tokens."""
        return self.detail == WEIGHTS


def match_names(pattern: str, names: Sequence[str]) -> list[str]:
    """Return the dotted `names` that match a glob, in which `*` stays within one component."""
    glob = pattern.replace(".", "/")
    return [name for name in names if PurePosixPath(name.replace(".", "/")).full_match(glob)]


def split_patterns(patterns: str | int | Iterable[str | int]) -> list[str]:
    """Split at commas, and write a layer's index as the name of its output."""
    items = [patterns] if isinstance(patterns, str | int) else patterns
    parts = [part.strip() for item in items for part in str(item).split(",")]
    return [f"{int(part)}.{OUTPUT}" if part.isdecimal() else part for part in parts]


def expand_patterns(
    patterns: str | int | Iterable[str | int], names: Sequence[str], model_name: str
) -> list[str]:
    """Return the `names` that match any pattern. Raise `ProbekitError` if one matches none."""
    matched, known = set(), set(names)
    for pattern in split_patterns(patterns) or [""]:
        if not (matches := [pattern] if pattern in known else match_names(pattern, names)):
            layer = pattern.partition(".")[0]
            in_layer = match_names(f"{layer}.**", names) if layer.isdecimal() else []
            parts = dict.fromkeys(name.partition(".")[2] for name in in_layer or names)
            raise ProbekitError(
                f"No hook point of {model_name} matches {pattern!r}. Write LAYER.PART, with a "
                f"layer from 0-{HookPoint.parse(names[-1]).layer}. "
                f"{f'Layer {layer} has' if in_layer else 'The parts are'} {', '.join(parts)}."
            )
        matched.update(matches)
    return [name for name in names if name in matched]
