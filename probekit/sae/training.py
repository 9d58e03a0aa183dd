"""From settings to autoencoder directories: naming, reuse, locks and controls."""

import copy
from collections.abc import Sequence
from contextlib import ExitStack
from itertools import product
from pathlib import Path
from typing import Any

import torch

from probekit.activations.edit_specs import parse_edits
from probekit.activations.keys import normalize_key
from probekit.activations.source import Source
from probekit.config import check_config_matches, compute_fingerprint
from probekit.devices import configure_malloc, select_device
from probekit.errors import ProbekitError, check_type
from probekit.models.base import Encoder
from probekit.models.metadata import is_control, slug
from probekit.models.registry import load_encoder
from probekit.progress import PROGRESS_BAR, Reporter
from probekit.sae.control import ControlSource
from probekit.sae.loop import SAELoop, SAERun
from probekit.sae.records import CONTROL_DIRECTORY, SAES, SAEConfig, SAEResult, SAETraining
from probekit.sae.report import write_report
from probekit.storage import acquire_lock
from probekit.training.curve_logging import open_tensorboard, require_tensorboard
from probekit.training.dataloader import get_default_workers

_EXPANSION_FACTOR = 8


def train_saes(
    source: Source,
    hook_points: str | Sequence[str],
    *,
    dictionary_size: int | Sequence[int] | None = None,
    k: int | Sequence[int] = 16,
    control: str | Encoder = "random",
    out: str | Path | None = None,
    device: str = "auto",
    workers: int | None = None,
    tensorboard: bool = False,
    reporter: Reporter = PROGRESS_BAR,
    **settings: Any,
) -> list[Path]:
    """Train or resume top-k sparse autoencoders, and return their directories.

    There is one for each combination of hook point, dictionary size and k. They share every
    encoder pass. Finished ones are not repeated.

    Args:
        source: A cache or a `Stream`.
        hook_points: Names or globs, such as `"6.output"` or `"*.mlp"`.
        dictionary_size: The number of features. The default is 8 times the hook point's width.
        k: The number of features that are active on a cell.
        control: The network on which the same training is repeated: `random`, `untrained`, an
            encoder or `none`. An encoder that is itself a control gets no named control.
        out: The directory of one autoencoder, or the parent of several. The default is in `saes/`.
        device: `auto`, `cpu`, `cuda` or `cuda:N`.
        workers: The processes that draw and read tables. The default is 0 on a CPU.
        tensorboard: Also log each curve to `tensorboard/` in its directory.
        reporter: Receives notes and progress.
        settings: `steps`, `batch_size`, `cells_per_table`, `reuse`, `learning_rate` and `seed`.

    Raises:
        ProbekitError: For an invalid setting, or a directory that holds something else.
    """
    check_type("source", source, Source, "open_cache() or Stream")
    check_type("hook_points", hook_points, str | list | tuple)
    source.require_splits("An autoencoder")
    if tensorboard:
        require_tensorboard()
    configure_malloc()
    target_device = select_device(device)
    configs = _list_configs(source, hook_points, dictionary_size, k, SAETraining(**settings))
    plans = {_get_directory(config, out, len(configs)): config for config in configs}
    source.require_layers([normalize_key(config.hook_point) for config in configs])
    encoder = source.encoder(target_device)
    if source.provenance.edits and not source.edits:  # a cache keeps only their text
        source = copy.copy(source)
        source.loaded_encoder, source.edits = encoder, parse_edits(source.provenance.edits)
    stages = [(source, plans)]
    if control_encoder := _load_control(encoder, control, target_device):
        control_source = ControlSource(source, control_encoder)
        update = {"provenance": control_source.provenance}
        control_plans = {
            d / CONTROL_DIRECTORY: c.model_copy(update=update) for d, c in plans.items()
        }
        stages.append((control_source, control_plans))
    for _, stage_plans in stages:
        _check_directories(stage_plans)
    workers = get_default_workers(target_device) if workers is None else workers
    for stage_source, stage_plans in stages:
        unfinished = {d: config for d, config in stage_plans.items() if not SAEResult.exists(d)}
        runs = [
            SAERun(config, directory, target_device) for directory, config in unfinished.items()
        ]
        if not runs:
            continue
        loop = SAELoop(stage_source, runs, target_device, reporter)
        with ExitStack() as stack:
            for run in runs:
                stack.enter_context(acquire_lock(run.directory))
                _check_directories({run.directory: run.config})  # another process may be faster
                run.config.write(run.directory)
                run.resume()
                if tensorboard:
                    run.log_point = stack.enter_context(
                        open_tensorboard(run.directory, run.learner.step)
                    )
            loop.train(workers)
    for directory in plans:
        write_report(directory)
    return list(plans)


def _list_configs(
    source: Source, hook_points: str | Sequence[str], sizes: Any, ks: Any, training: SAETraining
) -> list[SAEConfig]:
    sizes, ks = (dict.fromkeys(x if isinstance(x, list | tuple) else [x]) for x in (sizes, ks))
    configs = [
        SAEConfig(
            hook_point=name,
            width=(width := source.get_width(normalize_key(name))),
            dictionary_size=_EXPANSION_FACTOR * width if size is None else size,
            k=k,
            training=training,
            provenance=source.provenance,
            train_tables=None if source.prior else source.counts.train,
            val_tables=source.counts.val,
            test_tables=source.counts.test,
        )
        for name, size, k in product(source.expand_hook_points(hook_points), sizes, ks)
    ]
    if not configs:
        raise ProbekitError("`hook_points`, `dictionary_size` and `k` must not be empty.")
    return configs


def _get_directory(config: SAEConfig, out: str | Path | None, config_count: int) -> Path:
    name = f"{slug(config.hook_point)}-n{config.dictionary_size}-k{config.k}"
    if out is not None:
        return Path(out, name) if config_count > 1 else Path(out)
    fingerprint = compute_fingerprint(config.get_identity())
    return SAES / f"{config.provenance.encoder.slug}-{name}-{fingerprint[:8]}"


def _check_directories(plans: dict[Path, SAEConfig]) -> None:
    for directory, config in plans.items():
        if stored := SAEConfig.find(directory):
            check_config_matches(
                directory, config.KIND, stored.get_identity(), config.get_identity()
            )


def _load_control(encoder: Encoder, control: str | Encoder, device: torch.device) -> Encoder | None:
    if isinstance(control, Encoder):
        return control
    if control not in ("random", "untrained", "none"):
        raise ProbekitError(f"`control` is {control!r}; expected random, untrained or none.")
    if control == "none" or is_control(encoder.info.spec):
        return None
    try:
        return load_encoder(
            f"{control}:{encoder.info.spec}", precision=encoder.precision.compute, device=device
        )
    except ProbekitError as error:
        raise ProbekitError(f"Cannot load the control. {error} Or use `control=none`.") from error
