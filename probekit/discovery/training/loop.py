"""Train a discovery model, from random or given weights."""

import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import safetensors.torch
import torch
from torch import Tensor, nn

from probekit.config import check_config_matches, compute_digest
from probekit.data.batch import move_to_device
from probekit.devices import configure_malloc, fork_rng, select_device
from probekit.discovery.model import WEIGHTS_FILE, DiscoveryConfig
from probekit.discovery.network import DiscoveryNetwork, NetworkOutput
from probekit.discovery.training.batches import (
    MAX_BATCH_FACTOR,
    DiscoveryBatch,
    collate_tables,
    list_validation_indices,
    sample_batches,
)
from probekit.discovery.training.objective import DiscoveryObjective
from probekit.distributed import DistributedContext
from probekit.errors import ProbekitError
from probekit.metrics.scores import compute_ranking_metrics, off_diagonal, ranking_scores
from probekit.priors.base import BasePrior
from probekit.priors.registry import resolve_prior
from probekit.progress import SILENT, Reporter
from probekit.storage import acquire_lock, write_text
from probekit.training.checkpoint import (
    STATE_FILE,
    CheckpointTimer,
    load_state,
    save_state,
    write_weights,
)
from probekit.training.dataloader import get_default_workers, load_batches
from probekit.training.runs import CURVE_FILE
from probekit.training.trainer import Learner, Trainer
from probekit.workers import limit_blas_threads

_WEIGHT_DECAY, _WARMUP_STEPS, _DECAY_FRACTION = 0.02, 50, 0.7
_VALIDATION_COUNT, _LOG_INTERVAL = 4, 20


class _BatchModel(nn.Module):
    def __init__(self, network: DiscoveryNetwork) -> None:
        super().__init__()
        self.network = network

    def forward(self, batch: DiscoveryBatch) -> NetworkOutput:
        return self.network(batch.inputs)


class _SkippingLearner(Learner):
    """Skips a batch whose gradient is not finite, and counts it in the last metric."""

    def compute_gradients(self, batch: DiscoveryBatch) -> Tensor:
        term = super().compute_gradients(batch)
        is_finite = term.sum().isfinite()
        term = term.where(is_finite, 0)
        term[-1] = ~is_finite
        return term


def load_initial_weights(network: DiscoveryNetwork, directory: Path) -> str:
    """Copy the weights of a discovery model or a `relational` run, and return their digest.

    What a run lacks starts at 0 or has no effect, so `network` first gives that run's output.

    Raises:
        ProbekitError: `directory` has no such weights, or they have another number of rounds.
    """
    path, state = directory / WEIGHTS_FILE, network.state_dict()
    try:
        content = path.read_bytes()
        stored = safetensors.torch.load(content)
        stored.pop("reader.readout", None)
        for name in stored.keys() | {name for name in state if name.startswith("rounds.")}:
            state[name].zero_()[tuple(map(slice, stored[name].shape))] = stored[name]
    except (FileNotFoundError, KeyError, RuntimeError, safetensors.SafetensorError) as error:
        raise ProbekitError(
            f"`initial` is {directory}; expected a discovery model or a relational run on layer 0, "
            f"with `rounds={len(network.rounds)}`."
        ) from error
    return compute_digest(content)


@torch.no_grad()
def validate_network(
    network: DiscoveryNetwork, batches: Sequence[DiscoveryBatch]
) -> dict[str, float]:
    """Return the mean loss and AP of batches of one table, and the AUROC of confounding."""
    objective, losses, precisions, logits, truths = DiscoveryObjective(), [], [], [], []
    for batch in batches:
        on_device = move_to_device(batch, next(network.parameters()).device)
        outputs = network(on_device.inputs)
        losses.append(objective.compute_loss(outputs, on_device)[1][0].item())
        probabilities = outputs.compute_edge_probabilities()[0].cpu().numpy()
        precisions.append(ranking_scores(probabilities, batch.adjacency[0].numpy())["ap"])
        logits.append(off_diagonal(outputs.confounding[0].cpu().numpy()))
        truths.append(off_diagonal(batch.confounded[0].numpy()))
    confounding = compute_ranking_metrics(np.concatenate(logits), np.concatenate(truths))
    return {
        "val_loss": float(np.mean(losses)),
        "val_ap": float(pd.Series(precisions).mean()),
        "val_confounding_auroc": float(confounding["auroc"]),
    }


def train_discovery(
    config: DiscoveryConfig,
    directory: Path,
    *,
    initial: Path | None = None,
    device: str = "auto",
    workers: int | None = None,
    reporter: Reporter = SILENT,
) -> pd.DataFrame:
    """Train or resume the model in `directory`, and return its validation curve.

    Args:
        config: The architecture and the recipe.
        directory: Receives the config, the curve and the final weights.
        initial: The directory of a discovery model or a `relational` run to start from.
        device: A GPU multiplies in bfloat16 if it can, and a CPU in float32.
        workers: The number of processes that draw tables.
        reporter: Receives the progress and the validation scores.

    Raises:
        ProbekitError: `directory` holds other settings, or `initial` does not fit `config`.
    """
    configure_malloc()
    target_device = select_device(device)
    with fork_rng(config.recipe.seed):
        network = DiscoveryNetwork(config.rounds)
    digest = load_initial_weights(network, initial) if initial else None
    recipe = config.recipe.model_copy(update={"initial_weights": digest})
    config = config.model_copy(update={"recipe": recipe})
    if stored := DiscoveryConfig.find(directory):
        check_config_matches(directory, config.KIND, stored.model_dump(), config.model_dump())
    resolve_prior(recipe.prior)
    with acquire_lock(directory), limit_blas_threads():
        config.write(directory)
        if not (directory / WEIGHTS_FILE).exists():
            workers = get_default_workers(target_device) if workers is None else workers
            _train(network.to(target_device), config, directory, workers, reporter)
    return pd.read_csv(directory / CURVE_FILE)


def _list_matrices(network: DiscoveryNetwork) -> list[nn.Parameter]:
    return [each for each in network.parameters() if each.ndim == 2 and min(each.shape) >= 8]


def _train(
    network: DiscoveryNetwork,
    config: DiscoveryConfig,
    directory: Path,
    workers: int,
    reporter: Reporter,
) -> None:
    recipe, device = config.recipe, next(network.parameters()).device
    block = MAX_BATCH_FACTOR * recipe.batch_size
    prior = resolve_prior(recipe.prior, seed=recipe.seed, block=block)
    has_bfloat16 = device.type == "cuda" and torch.cuda.is_bf16_supported(False)
    learner = _SkippingLearner(
        "The discovery model",
        _BatchModel(network),
        DiscoveryObjective(),
        _list_matrices(network),
        steps=recipe.steps,
        learning_rate=recipe.learning_rate,
        weight_decay=_WEIGHT_DECAY,
        schedule=None,
        compute="bfloat16" if has_bfloat16 else "float32",
        is_pure=device.type == "cpu",  # shapes rarely repeat, so CUDA graphs would not be reused
    )
    validation_prior = resolve_prior(recipe.prior)
    validation_batches = list(
        load_batches(
            partial(_load_validation_batch, validation_prior),
            list_validation_indices(validation_prior, recipe),
            workers,
        )
    )
    curve: list[dict[str, float]] = []
    losses: list[float] = []
    totals = {"tables": 0, "seconds": 0.0, "cpu_seconds": 0.0, "skipped_batches": 0}
    if state := load_state(directory):
        network.load_state_dict(state["weights"])
        learner.load_state_dict(state, state["step"])
        curve, losses, totals = state["curve"], state["losses"], state["totals"]

    def get_progress() -> float:
        return max(learner.step / recipe.steps, totals["seconds"] / (recipe.seconds or np.inf))

    def record_validation() -> None:
        scores = validate_network(network, validation_batches)
        train_loss = float(np.mean(losses)) if losses else np.nan
        curve.append({"step": learner.step, **totals, "train_loss": train_loss, **scores})
        losses.clear()
        write_text(directory / CURVE_FILE, pd.DataFrame(curve).round(4).to_csv(index=False))
        reporter.note(
            f"Step {learner.step}, {totals['tables']:,} tables: "
            f"validation loss {scores['val_loss']:.3f}, AP {scores['val_ap']:.3f}"
        )

    if not curve:
        record_validation()
    trainer, timer = Trainer([learner], DistributedContext()), CheckpointTimer()
    steps = range(learner.step, recipe.steps)
    start, cpu_start = time.monotonic(), time.process_time()
    for batches in load_batches(partial(sample_batches, prior, recipe), steps, workers):
        warmup = (learner.step + 1) / min(_WARMUP_STEPS, recipe.steps / 10)
        scale = min(1, warmup, (1 - get_progress()) / _DECAY_FRACTION)
        learner.learning_rate = recipe.learning_rate * scale
        trainer.step(move_to_device(batches, device))

        totals["tables"] += sum(len(batch.weights) for batch in batches)
        totals["seconds"] += time.monotonic() - start
        totals["cpu_seconds"] += time.process_time() - cpu_start
        should_validate = get_progress() * _VALIDATION_COUNT >= len(curve) or get_progress() >= 1
        should_save = timer.is_due()
        if should_validate or should_save or learner.step % _LOG_INTERVAL == 0:
            metrics = learner.read_metrics()
            losses += [row[0] for row in metrics]
            totals["skipped_batches"] += round(sum(row[-1] for row in metrics))
            done = min(100, int(100 * get_progress()))
            reporter.advance("Training", done, 100, f"loss {np.mean(losses[-200:]):.3f}")
        if should_validate:
            record_validation()
        if get_progress() >= 1:
            break
        if should_save:
            history = {"step": learner.step, "curve": curve, "losses": losses, "totals": totals}
            save_state(
                directory, {"weights": network.state_dict()} | learner.state_dict() | history
            )
        start, cpu_start = time.monotonic(), time.process_time()

    weights: dict[str, Tensor] = {name: each.cpu() for name, each in network.state_dict().items()}
    write_weights(directory, weights, {})
    (directory / STATE_FILE).unlink(missing_ok=True)


def _load_validation_batch(prior: BasePrior, index: int) -> DiscoveryBatch:
    return collate_tables([prior.table("val", index)], 1.0)
