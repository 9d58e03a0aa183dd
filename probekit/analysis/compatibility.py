"""Check and merge two designs of one study directory."""

from pathlib import Path

from probekit.analysis.config import StudyConfig
from probekit.analysis.definition import load_definitions
from probekit.analysis.results import RESULTS_FILE
from probekit.analysis.study import BASELINES_DIRECTORY
from probekit.config import check_config_matches
from probekit.errors import ProbekitError


def check_compatible(directory: Path, stored: StudyConfig, requested: StudyConfig) -> None:
    """Raise `ProbekitError` unless `requested` can continue the study `stored`.

    Baseline limits may change until they have been used, and `baseline_tables` at any time.
    """
    mutable_fields = {"baseline_tables"}
    if (
        not any(directory.glob(f"{RESULTS_FILE}*"))
        and not (directory / BASELINES_DIRECTORY).exists()
    ):
        mutable_fields |= {"resamples", "seconds"}
    identities = (
        design.dump_identity(
            include={
                "budget": True,
                "layer": True,
                "encoder": {"weights"},
                "data": True,
                "target": True,
            },
            exclude={"budget": mutable_fields, "data": {"name"}},
        )
        for design in (stored, requested)
    )
    check_config_matches(directory, "study", *identities)


def merge_designs(stored: StudyConfig, requested: StudyConfig) -> StudyConfig:
    """Return `requested`, extended by the studies, layers, seeds and runs of `stored`."""
    studies = [name for name in load_definitions() if name in stored.studies + requested.studies]
    if requested.other_encoders[: len(stored.other_encoders)] != stored.other_encoders:
        raise ProbekitError("Another process has added encoders to this study. Repeat the command.")
    return requested.model_copy(
        update={
            "studies": tuple(studies),
            "layers": tuple(sorted({*stored.layers, *requested.layers})),
            "seeds": max(stored.seeds, requested.seeds),
            "tasks": max(stored.tasks, requested.tasks),
            "checkpoints": requested.checkpoints or stored.checkpoints,
            "baselines": tuple(dict.fromkeys(stored.baselines + requested.baselines)),
            "baseline_codes": stored.baseline_codes | requested.baseline_codes,
            "skipped": stored.skipped | requested.skipped,
            "grid": {
                name: tuple(dict.fromkeys(stored.grid.get(name, ()) + requested.grid.get(name, ())))
                for name in studies
            },
        }
    )
