"""Background knowledge: forbidden edges, required edges and tiers."""

import json
import tomllib
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations, product
from pathlib import Path
from typing import Any

import numpy as np

from probekit.data.graphs import reachability
from probekit.data.tables import Bools, Floats
from probekit.discovery.graphs import propagate_directions
from probekit.errors import ProbekitError
from probekit.io.cells import find_name_index

type Edges = Iterable[Sequence[Hashable]]
type Tiers = Iterable[Iterable[Hashable]]

_KEYS = ("forbidden", "required", "tiers")


@dataclass(frozen=True, eq=False)
class Knowledge:
    """Flags [variables, variables] on the edges i → j.

    Attributes:
        forbidden: The edge is absent.
        required: The edge is present.
        precedes: i is in an earlier tier than j, so that no path leads from j to i.
    """

    forbidden: Bools
    required: Bools
    precedes: Bools


def read_knowledge_file(path: Path) -> dict[str, Any]:
    """Return the `forbidden`, `required` and `tiers` arguments in a JSON or TOML file.

    Raises:
        ProbekitError: The file is absent or malformed, or has other keys.
    """
    if not path.is_file():
        raise ProbekitError(f"There is no file {path}. Check `knowledge`.")
    is_toml = path.suffix.lower() == ".toml"
    try:
        content = (
            tomllib.loads(path.read_text("utf-8-sig")) if is_toml else json.loads(path.read_bytes())
        )
    except ValueError as error:
        raise ProbekitError(
            f"{path} is not valid {'TOML' if is_toml else 'JSON'}: {error}."
        ) from error
    if not isinstance(content, dict) or not set(content) <= set(_KEYS):
        raise ProbekitError(f"{path} must be a mapping with only the keys {', '.join(_KEYS)}.")
    return content


def build_knowledge(
    names: Sequence[Hashable],
    left_out: Mapping[Hashable, str],
    merged: Mapping[Hashable, Sequence[Hashable]],
    *,
    forbidden: Edges | None = None,
    required: Edges | None = None,
    tiers: Tiers | None = None,
) -> Knowledge:
    """Resolve constraints on column names to the variables `names`.

    A constraint on a column in `left_out` is ignored, unless it requires an edge. One on an
    indicator column applies to the variable that it was `merged` into.

    Raises:
        ProbekitError: A constraint is malformed, names no column, or contradicts another.
    """
    indices: dict[Hashable, int | None] = dict.fromkeys(left_out)
    indices |= {name: index for index, name in enumerate(names)}
    indices |= {member: indices[name] for name, members in merged.items() for member in members}
    columns = list(indices)

    def resolve_lists(parameter: str, lists: Any) -> list[list[int]]:
        resolved = []
        for entry in _convert_to_list(parameter, () if lists is None else lists):
            entry = _convert_to_list(parameter, entry)
            if parameter != "tiers" and len(entry) != 2:
                raise ProbekitError(f"`{parameter}` has {entry!r}; expected [cause, effect].")
            entry = [columns[find_name_index(name, columns, f"`{parameter}`")] for name in entry]
            for name in entry:
                if parameter == "required" and name in left_out:
                    raise ProbekitError(f"`required` names {name!r}, but {left_out[name]}.")
            resolved.append([index for name in entry if (index := indices[name]) is not None])
        return resolved

    is_forbidden, is_required, precedes = np.zeros((3, len(names), len(names)), dtype=bool)
    for matrix, parameter, edges in (
        (is_forbidden, "forbidden", forbidden),
        (is_required, "required", required),
    ):
        for edge in resolve_lists(parameter, edges):
            if len(edge) == 2:
                matrix[*edge] = True
    for earlier, later in combinations(resolve_lists("tiers", tiers), 2):
        for first, second in product(earlier, later):
            if first == second:
                raise ProbekitError(f"`tiers` has {names[first]!r} in two tiers; expected one.")
            precedes[first, second] = True
    for conflicts, reason in (
        (is_forbidden, "`forbidden` also has"),
        (reachability(is_required).T, "closes a cycle"),
        (reachability(is_required | precedes).T, "contradicts `tiers`"),
    ):
        for cause, effect in np.argwhere(is_required & conflicts).tolist():
            raise ProbekitError(
                f"`required` has the edge {names[cause]!r} → {names[effect]!r}, which {reason}."
            )
    ancestors = reachability(is_required | precedes) & ~np.eye(len(names), dtype=bool)
    return Knowledge(is_forbidden | ancestors.T, is_required, precedes)


def _convert_to_list(parameter: str, items: Any) -> list[Any]:
    if isinstance(items, str | Mapping) or not isinstance(items, Iterable):
        raise ProbekitError(f"`{parameter}` has {items!r}; expected a list of lists of names.")
    return list(items)


def apply_knowledge(probabilities: Floats, knowledge: Knowledge, threshold: float) -> Floats:
    """Return `probabilities` [variables, variables] made consistent with `knowledge`.

    A link keeps its probability if one direction is forbidden, because the data identify links
    better than directions. The known directions then propagate to the links at `threshold`.
    """
    forbidden, required = knowledge.forbidden, knowledge.required
    links = np.minimum(probabilities + probabilities.T, 1)
    result = np.where(forbidden.T, links, probabilities)
    result = np.where(required, 1, np.where(forbidden, 0, result))
    is_known = ~forbidden & (forbidden.T | required)
    return propagate_directions(result, is_known, threshold, knowledge.precedes)
