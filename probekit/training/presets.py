"""Named training budgets."""

from pathlib import Path
from typing import Any

from pydantic import Field

from probekit.activations.keys import get_layer, normalize_key
from probekit.activations.manifest import PriorName, Storage
from probekit.config import Config
from probekit.data.probe_target import Target
from probekit.errors import ProbekitError, check_type
from probekit.probes.options import BUILT_IN_PROBES, ProbeOptions
from probekit.training.runs import ProbeJob, TrainingConfig, read_finished, resolve_run_directory
from probekit.training.warm_start import attach_initial_run


class Preset(Config):
    """`linear` changes the recipe for the linear probe. `val` and `test` size a stream's splits."""

    recipe: TrainingConfig
    linear: dict[str, Any] = Field(default_factory=dict)
    options: ProbeOptions = ProbeOptions()
    val: int = 50
    test: int = 100
    streams: bool = False
    prior: PriorName = "paper"
    storage: Storage = "float16"


PRESETS = {
    "quick": Preset(
        recipe=TrainingConfig(steps=200, reuse=4, row_share=0.5, validations=4, ranking_weight=1),
        linear={"steps": 100, "reuse": 2, "learning_rate": 1e-2, "ranking_weight": 0},
        options=ProbeOptions(tokens=4, attention="cells"),
        val=15,
        test=25,
    ),
    "cpu": Preset(
        recipe=TrainingConfig(steps=2400, reuse=4, row_share=0.75, ranking_weight=1),
        linear={"steps": 500, "reuse": 2, "learning_rate": 6e-3, "ranking_weight": 0},
        options=ProbeOptions(tokens=4, attention="cells"),
    ),
    "gpu": Preset(
        recipe=TrainingConfig(
            steps=10_000, batch_size=32, validations=20, patience=8, ranking_weight=1
        ),
        linear={"steps": 1000, "learning_rate": 6e-3, "ranking_weight": 0},
        options=ProbeOptions(tokens=8, attention="cells"),
        val=100,
        test=500,
    ),
    "paper": Preset(
        recipe=TrainingConfig(
            steps=100_000,
            batch_size=32,
            optimiser="adamw",
            learning_rate=5e-4,
            schedule="cosine",
            shuffle_variables=False,
            balance_edges=True,
            validations=100,
            patience=None,
        ),
        options=ProbeOptions(attention="cross", depth="layer", whiten=False),
        val=100,
        test=500,
        streams=True,
    ),
    "discover": Preset(
        recipe=TrainingConfig(
            steps=6500,
            batch_size=4,
            learning_rate=2e-3,
            weight_decay=0.03,
            shuffle_variables=False,
            weigh_by_size=True,
            acyclicity=0,
            validations=3,
        ),
        val=150,
        test=300,
        streams=True,
        prior="wide",
        storage="float32",
    ),
}


def get_preset(name: str) -> Preset:
    if name not in PRESETS:
        raise ProbekitError(f"There is no preset {name!r}. Use {', '.join(PRESETS)}.")
    return PRESETS[name]


def make_job(
    probe: str = "standard",
    layer: int | str = 4,
    *,
    preset: str = "cpu",
    target: str | Target = "edges",
    initial_run: str | Path | None = None,
    **changes: Any,
) -> ProbeJob:
    """Return a preset's job, for `train_probes`.

    Args:
        probe: A built-in probe, an entry point or `module:Class`.
        layer: A layer's index, or a hook point such as `"3.mlp"`.
        preset: The training budget: `quick`, `cpu`, `gpu`, `paper` or `discover`.
        target: A built-in target, an entry point, `module:attribute` or a `Target`.
        initial_run: A finished run of the same probe, layer, graph target and encoder. Training
            starts from its weights, and its `ProbeOptions` replace the preset's.
        changes: Any field of `TrainingConfig`, of `ProbeOptions` or of the probe's own `Options`.

    Raises:
        ProbekitError: If a name, a keyword or a value is invalid, or `initial_run` does not fit.
    """
    check_type("probe", probe, str)
    base, key, options_class = get_preset(preset), normalize_key(layer), ProbeOptions
    has_custom_options = set(changes) - {*ProbeOptions.model_fields, *TrainingConfig.model_fields}
    if has_custom_options and probe not in BUILT_IN_PROBES:
        from probekit.probes.registry import resolve_probe  # imports torch

        options_class = resolve_probe(probe).Options
    requested = {name: changes.pop(name) for name in options_class.model_fields if name in changes}
    defaults, initial_directory = base.options.model_dump(exclude_unset=True), None
    if initial_run is not None:
        check_type("initial_run", initial_run, str | Path)
        initial_directory = resolve_run_directory(initial_run)
        defaults = read_finished(initial_directory)[0].job.options.model_dump()
    options = options_class(**defaults | requested)
    standard_fields = set(ProbeOptions.model_fields)
    recipe = base.recipe.model_dump() | (base.linear if probe == "linear" else {}) | changes
    job = ProbeJob(
        probe=probe,
        layer=get_layer(key) if isinstance(key, str) else key,
        hook_point=key if isinstance(key, str) else None,
        options=ProbeOptions(**options.model_dump(include=standard_fields)),
        custom_options=options.model_dump(
            mode="json", exclude=standard_fields, exclude_defaults=True
        )
        or None,
        recipe=TrainingConfig(**recipe),
    ).replace_target(target)
    return attach_initial_run(job, initial_directory) if initial_directory else job
