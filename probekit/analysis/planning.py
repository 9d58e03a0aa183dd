"""Combine a request with what a study directory already holds."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from probekit.analysis.compatibility import check_compatible, merge_designs
from probekit.analysis.config import RunSpec, StudyConfig
from probekit.analysis.definition import get_definition, load_definitions
from probekit.analysis.presets import StudyPreset
from probekit.analysis.resolution import (
    describe_baselines,
    describe_target,
    get_study_preset,
    resolve_budget,
)
from probekit.analysis.study import Study
from probekit.analysis.support import (
    find_probe_limitation,
    find_unsupported_studies,
    list_omissions,
)
from probekit.analysis.tasks import LabeledTable, draw_task
from probekit.baselines.registry import BASELINES
from probekit.data.probe_target import Target
from probekit.errors import ProbekitError
from probekit.models.base import Encoder
from probekit.models.hooked_model import load_model
from probekit.models.metadata import format_layers, is_control, slug
from probekit.priors.base import BasePrior
from probekit.probes.registry import resolve_probe, select_probe_class
from probekit.progress import SILENT, Reporter
from probekit.training.pretrain import MODEL_FILE, PretrainingConfig

STUDIES_DIRECTORY = Path("studies")
_DEFAULT_LAYER = 4


def open_study(
    study: str | Sequence[str],
    encoder: Encoder | Sequence[Encoder],
    *,
    preset: str | StudyPreset | None = None,
    settings: Mapping[str, Any] | None = None,
    prior: str | BasePrior | None = None,
    target: str | Target | None = None,
    out: str | Path | None = None,
    layers: Iterable[int] | None = None,
    layer: int | None = None,
    seeds: int | None = None,
    probes: Sequence[str] | None = None,
    baselines: Sequence[str] | None = None,
    tasks: int | None = None,
    pretraining: str | Path | None = None,
    data: str | Path | pd.DataFrame | None = None,
    target_column: str | None = None,
    reporter: Reporter = SILENT,
) -> Study:
    """Return the study that covers both its directory's content and the request. Write nothing.

    An argument that is None takes its stored value, if the directory holds a study. Whatever the
    encoder lacks is skipped, reported at once, and listed in `design.skipped`.

    Args:
        study: One or more study names, or `all`.
        encoder: A trained encoder. `comparison` and `similarity` read several, which add
            `comparison` unless `similarity` is named. The other studies use the first.
        preset: A key of `BUDGETS`, by default `cpu`, or a `StudyPreset`.
        settings: Changes to the preset. See `StudyPreset.apply_settings`.
        prior: `paper`, `wide`, `realistic`, `module:attribute` or a prior. A stored study on a
            user's prior needs it again.
        target: What `layers` decodes in place of the graph: a name, `module:attribute` or a
            `Target`. A stored study of a user's target needs it again.
        out: The study directory, by default `studies/ENCODER-PRESET`.
        layers: The layers that sweeps cover, by default all.
        layer: The comparison layer, by default 4.
        seeds: The number of runs of each grid point, by default the preset's.
        probes: The probes of the named studies, by default each study's own.
        baselines: Built-in names, entry points or `module:function`. By default, all built-in ones
            for the study `baselines`.
        tasks: The number of prediction tasks, by default the preset's.
        pretraining: The directory whose checkpoints `emergence` reads, by default the encoder's.
        data: A labeled table, as a file or DataFrame, for `similarity`, `layer-edits` and
            `attribution`. By default they use tasks from the prior.
        target_column: The column of `data` to predict.
        reporter: Receives the progress.

    Raises:
        ProbekitError: An argument is invalid, or conflicts with the stored study.
    """
    encoders = list(encoder) if isinstance(encoder, Sequence) else [encoder]
    _check_encoders(encoders)
    if data is None and target_column is not None:
        raise ProbekitError("`target_column` names a column of `data`. Pass that too.")
    table = None if data is None else LabeledTable.read(data, target_column)
    if out is None:
        suffix = f"-{slug(Path(table.info.name).stem)}" if table else ""
        name = f"{encoders[0].info.slug}-{get_study_preset(preset).preset}{suffix}"
        out = STUDIES_DIRECTORY / name
    directory = Path(out)
    stored = StudyConfig.find(directory)
    budget, user_prior = resolve_budget(stored, preset, prior, settings or {})
    if layer is None:
        layer = stored.layer if stored else min(map(_choose_layer, encoders))
    for compared in encoders:
        compared.validate_layers([layer])
    training = stored.training if stored else budget.resolve_training()
    data_info = table.info if table else stored and stored.data
    study_target = describe_target(target, stored)
    design = StudyConfig(
        encoder=encoders[0].info,
        budget=budget,
        layer=layer,
        training=training,
        data=data_info,
        target=study_target,
    )
    if stored:
        check_compatible(directory, stored, design)
    base = stored or design

    names = [study] if isinstance(study, str) else list(study)
    if study_target:
        if set(names) != {"layers"} or len(encoders) > 1:
            raise ProbekitError("`target` applies only to the study layers, on one encoder.")
        probes = probes or (None if stored else ["linear"])
        for probe in probes or ():
            select_probe_class(probe, study_target.info)
    checkpoints = base.checkpoints
    if pretraining is not None or not checkpoints:
        checkpoints = _find_checkpoints(encoders[0], pretraining, required="emergence" in names)
    includes_all, names = "all" in names, _expand_names(names, base, bool(checkpoints))
    known_weights = {info.weights for info in base.compared_encoders.values()}
    added_encoders = [e.info for e in encoders if e.info.weights not in known_weights]
    if len(encoders) > 1 and "similarity" not in names:
        names.append("comparison")
    elif "comparison" in names and len(encoders) == 1 and not base.other_encoders:
        raise ProbekitError("comparison needs two or more encoders. Give `encoder` several.")
    unsupported = find_unsupported_studies(names, [e.info for e in encoders], layer)
    if user_prior and "attention" in names:  # its figure samples tables without importing code
        unsupported["attention"] = "it needs a built-in prior"
    if not (names := [name for name in names if name not in unsupported]):
        name, reason = next(iter(unsupported.items()))
        raise ProbekitError(f"The study {name} cannot run: {reason}.")
    definitions = [get_definition(name) for name in names]
    needs_graphs = not study_target and any(
        each.list_runs or each.baselines for each in definitions
    )
    if user_prior and needs_graphs:
        _require_graphs(user_prior)
    if table and not any(definition.uses_data for definition in definitions):
        raise ProbekitError("`data` applies to similarity, layer-edits and attribution. Add one.")
    if table:  # a target that a model cannot predict fails now, and not after hours of training
        draw_task(load_model(encoders[0]), table, 0)
    if layers is not None or (any(d.sweeps_layers for d in definitions) and not base.layers):
        layers = _select_cell_layers(encoders[0], layers)
    if tasks is None and not any(get_definition(name).uses_tasks for name in base.studies):
        uses_tasks = any(definition.uses_tasks for definition in definitions)
        tasks = min(budget.test, budget.max_tasks or budget.test) if uses_tasks else None

    requested = StudyConfig(
        **dict(base)
        | {
            "budget": budget,
            "studies": [name for name in load_definitions() if name in (*base.studies, *names)],
            "layers": sorted({*base.layers, *(layers or ())}),
            "seeds": (base.seeds if stored else budget.seeds) if seeds is None else seeds,
            "tasks": base.tasks if tasks is None else tasks,
            "checkpoints": checkpoints,
            "baselines": _select_baselines(base, names, baselines),
            "baseline_codes": describe_baselines(baselines or (), base.baseline_codes),
            "other_encoders": (*base.other_encoders, *added_encoders),
            "includes_all": base.includes_all or includes_all,
        }
    )
    grid = _extend_grid(base, requested, dict.fromkeys(names, probes) if probes else {})
    _check_probes(grid, probes or ())
    _check_baselines(requested, grid)
    design = merge_designs(base, requested.model_copy(update={"grid": grid}))
    skipped = {f"the study {name}": reason for name, reason in unsupported.items()}
    skipped |= dict(list_omissions(design))
    for subject, reason in skipped.items():
        reporter.note(f"Skipping {subject}: {reason}.")
    design = design.model_copy(update={"skipped": design.skipped | skipped})
    return Study(
        directory,
        design,
        encoders,
        reporter,
        baselines or (),
        table,
        user_prior,
        target if study_target else None,
    )


def _choose_layer(encoder: Encoder) -> int:
    """Return the deepest layer up to the paper's that has a token for each variable, or else 1."""
    candidates = range(1, min(_DEFAULT_LAYER, encoder.info.depth) + 1)
    return max(set(candidates) - set(encoder.info.row_layers), default=1)


def _select_cell_layers(encoder: Encoder, layers: Iterable[int] | None) -> list[int]:
    requested = encoder.validate_layers(layers)
    if not (selected := sorted(set(requested) - set(encoder.info.row_layers))):
        raise ProbekitError(
            f"`layers` {format_layers(requested)} of {encoder.info.name} have one token per row, "
            "so no graph can be probed there. Choose lower layers."
        )
    return selected


def _check_encoders(encoders: Sequence[Encoder]) -> None:
    if not encoders or len({encoder.info.weights for encoder in encoders}) < len(encoders):
        raise ProbekitError("`encoder` must be one or more encoders with distinct weights.")
    for encoder in encoders:
        if is_control(encoder.info.spec):
            raise ProbekitError(
                f"{encoder.info.name} is a control, and a study adds those itself. "
                "Give `encoder` a trained encoder."
            )


def _require_graphs(prior: BasePrior) -> None:
    if prior.table("val", 0).adjacency is None:
        raise ProbekitError(
            f"`prior` {type(prior).__name__} gives tables without `adjacency`, "
            "but this study scores graphs."
        )


def _find_checkpoints(
    encoder: Encoder, pretraining: str | Path | None, *, required: bool
) -> dict[int, str]:
    if pretraining is None:
        path = Path(encoder.info.spec)
        if path.name == MODEL_FILE and PretrainingConfig.exists(path.parent):
            pretraining = path.parent
        elif required:
            raise ProbekitError(
                "emergence reads the checkpoints of `probekit pretrain`. "
                "Name its directory with `pretraining`."
            )
        else:
            return {}
    paths = PretrainingConfig.read(Path(pretraining)).checkpoints(Path(pretraining))
    if missing_paths := [path for path in paths.values() if not path.is_file()]:
        if not required and Path(pretraining) == Path(encoder.info.spec).parent:
            return {}  # only the final checkpoint was copied
        raise ProbekitError(f"{missing_paths[0]} is missing. Let `probekit pretrain` finish first.")
    return {step: str(path) for step, path in paths.items()}


def _expand_names(names: Sequence[str], base: StudyConfig, has_checkpoints: bool) -> list[str]:
    """Replace `all` by the studies that it stands for."""
    if not names:
        raise ProbekitError("`study` is empty. Name at least one study, or all.")
    expanded = [name for name in names if name != "all"]
    if "all" in names:
        defaults = [name for name, study in load_definitions().items() if not study.is_optional]
        expanded += base.studies if base.includes_all else defaults
        expanded += ["emergence"] if has_checkpoints else []
    return expanded


def _select_baselines(
    base: StudyConfig, names: Sequence[str], baselines: Sequence[str] | None
) -> list[str]:
    added_studies = [name for name in names if name not in base.studies]
    if baselines is None:
        baselines = list(BASELINES) if "baselines" in added_studies else []
    elif "baselines" not in (*base.studies, *names):
        raise ProbekitError("`baselines` applies to the study baselines. Add that study.")
    required = [name for study in added_studies for name in get_definition(study).baselines]
    required = [] if base.target else required  # baselines predict graphs
    return list(dict.fromkeys([*base.baselines, *baselines, *required]))


def _extend_grid(
    base: StudyConfig, requested: StudyConfig, probes_by_study: Mapping[str, Sequence[str]]
) -> dict[str, tuple[RunSpec, ...]]:
    """Return the runs that the request adds, but none that only a newer grid definition adds."""
    grid = {}
    for name in requested.studies:
        definition, stored_probes = get_definition(name), base.get_probes(name)
        specs: list[RunSpec] = []
        if list_runs := definition.list_runs:
            probes = probes_by_study.get(name) or stored_probes or definition.probes
            for probe in dict.fromkeys([*stored_probes, *probes]):
                if reason := find_probe_limitation(requested, probe):
                    if probe in probes_by_study.get(name, ()):
                        raise ProbekitError(f"`probes` has {probe}, which cannot run: {reason}.")
                    continue
                previous = set(list_runs(base, probe)) if probe in stored_probes else set()
                specs += [spec for spec in list_runs(requested, probe) if spec not in previous]
        grid[name] = (*base.grid.get(name, ()), *specs)
    return grid


def _check_probes(grid: Mapping[str, Sequence[RunSpec]], requested_probes: Sequence[str]) -> None:
    grid_probes = {spec.probe for specs in grid.values() for spec in specs}
    for probe in requested_probes:
        resolve_probe(probe)
        if probe not in grid_probes:
            raise ProbekitError(f"No requested study trains {probe}. Remove it from `probes`.")
    for probe in grid_probes - set(requested_probes):
        if ":" in probe:
            raise ProbekitError(
                f"This study uses the probe {probe}, and a stored file never imports code. "
                f"If you trust that module, pass `probes={probe}`."
            )


def _check_baselines(design: StudyConfig, grid: Mapping[str, Sequence[RunSpec]]) -> None:
    if unknown := design.budget.baseline_tables.keys() - {*BASELINES, *design.baselines}:
        raise ProbekitError(f"This study has no baseline {min(unknown)!r} for `baseline_tables`.")
    # results.csv has one column for both kinds of name.
    if shared := {spec.probe for spec in grid.get("baselines", ())} & set(design.baselines):
        raise ProbekitError(f"{min(shared)} is the name of a probe and of a baseline. Rename one.")
