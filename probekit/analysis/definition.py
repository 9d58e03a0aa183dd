"""What a file in `studies/` defines, and the registry of those files."""

import pkgutil
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING

from probekit.analysis import studies
from probekit.analysis.config import MAIN_PROBES, RunSpec, StudyConfig
from probekit.errors import ProbekitError

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

    from probekit.analysis.claims import Claim
    from probekit.analysis.measurements import Measurement
    from probekit.analysis.results import Results
    from probekit.analysis.study import Study


@dataclass(frozen=True, kw_only=True)
class StudyDefinition:
    """The module `studies/NAME.py` holds one as `STUDY`, and that adds `probekit study NAME`.

    Attributes:
        order: The position in the report.
        caption: The text above the table.
        make_table: Returns the table, with strings as cells. Its `attrs["notes"]` may list
            sentences to add to the caption.
        figures: The function that draws each figure, by file name. It may return None to skip it.
        probes: The default probes. `list_runs` is called once for each.
        list_runs: Returns the grid of one probe. The result is stored in study.json.
        list_measurements: Returns the work that trains nothing.
        list_claims: Returns the claims that the results test.
        baselines: The baselines that the claims and figures need.
        sweeps_layers, uses_tasks: Whether it reads `StudyConfig.layers` and `StudyConfig.tasks`.
        uses_data: Whether its tasks come from the user's table, if the study has one.
        requires: What the encoder must not have in `EncoderInfo.lacks`. Otherwise it is skipped.
        compares_encoders: Whether it reads every encoder, and not only the first.
        measures_accuracy: Whether results include each encoder's classification accuracy.
        is_optional: Whether `all` omits it.
        is_covered: Whether the stored grid of another study has its runs, so that it is reported.
    """

    order: int
    caption: str
    make_table: Callable[[Results], pd.DataFrame]
    figures: Mapping[str, Callable[[Results], Figure | None]]
    probes: tuple[str, ...] = MAIN_PROBES
    list_runs: Callable[[StudyConfig, str], Iterable[RunSpec]] | None = None
    list_measurements: Callable[[Study], Iterable[Measurement]] | None = None
    list_claims: Callable[[Results], Iterable[Claim]] | None = None
    baselines: tuple[str, ...] = ()
    sweeps_layers: bool = False
    uses_tasks: bool = False
    uses_data: bool = False
    requires: tuple[str, ...] = ()
    compares_encoders: bool = False
    measures_accuracy: bool = False
    is_optional: bool = False
    is_covered: Callable[[StudyConfig], bool] | None = None


@cache
def load_definitions() -> dict[str, StudyDefinition]:
    """Return every study by name, in report order."""
    definitions = {
        module.name.replace("_", "-"): import_module(f"{studies.__name__}.{module.name}").STUDY
        for module in pkgutil.iter_modules(studies.__path__)
    }
    return dict(sorted(definitions.items(), key=lambda item: item[1].order))


def get_definition(name: str) -> StudyDefinition:
    """Return the study `name`. Raise `ProbekitError` if there is none."""
    if name not in (definitions := load_definitions()):
        raise ProbekitError(f"There is no study {name!r}. Use {', '.join(definitions)} or all.")
    return definitions[name]
