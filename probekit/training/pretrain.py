"""Pretrain a small TabPFN v2 network on prediction alone."""

from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from probekit.compilation import should_compile
from probekit.config import check_config_matches
from probekit.data.batch import move_to_device, select_tables
from probekit.devices import configure_malloc, fork_rng, require_memory, select_device
from probekit.distributed import DistributedContext
from probekit.models.tabpfn.checkpoints import create_network, get_block_matrices, save_network
from probekit.progress import SILENT, Reporter
from probekit.storage import acquire_lock, write_text
from probekit.training.checkpoint import STATE_FILE, CheckpointTimer, load_state, save_state
from probekit.training.dataloader import get_default_workers, load_batches
from probekit.training.pretraining_batches import sample_batches
from probekit.training.pretraining_config import MODEL_FILE as MODEL_FILE
from probekit.training.pretraining_config import PretrainingConfig as PretrainingConfig
from probekit.training.pretraining_objective import PretrainingModel, PretrainingObjective
from probekit.training.trainer import Learner, Trainer, require_parameter_memory

_WEIGHT_DECAY = 0.03
_LOG_INTERVAL = 100  # steps
_MEMORY_HINT = "Lower `batch_size`, `width` or `layers`."


def pretrain(
    config: PretrainingConfig,
    directory: Path,
    *,
    device: str = "auto",
    workers: int | None = None,
    reporter: Reporter = SILENT,
) -> Path:
    """Train or resume, and return the path of the final checkpoint.

    A GPU computes in float16, and a CPU in float32. `workers` processes draw the tables.

    Raises:
        ProbekitError: If `directory` holds other settings, if the job cannot fit the memory, or if
            the loss is not finite.
    """
    configure_malloc()
    target_device = select_device(device)
    context = DistributedContext.initialize(target_device)
    if stored := PretrainingConfig.find(directory):
        check_config_matches(
            directory, "pretraining", stored.dump_identity(), config.dump_identity()
        )
    require_parameter_memory(partial(_build_model, config), target_device, _MEMORY_HINT)
    model = _build_model(config).to(target_device)
    byte_count = _measure_activation_bytes(model, config) / context.world_size
    require_memory(byte_count, target_device, "A step", _MEMORY_HINT)
    with ExitStack() as locks:
        if context.is_main_process:
            locks.enter_context(acquire_lock(directory))
            config.write(directory)
        if not all(context.all_gather((directory / MODEL_FILE).exists())):
            workers = get_default_workers(target_device) if workers is None else workers
            _train(model, config, directory, context, workers, reporter)
    context.all_gather(None)
    return directory / MODEL_FILE


def _build_model(config: PretrainingConfig) -> PretrainingModel:
    shape = {"emsize": config.width, "nlayers": config.layers, "nhead": config.heads}
    network = create_network("tabpfn_v2", seed=config.seed, **shape)
    masked_layers = () if config.objective == "label" else config.masked_layers or (config.layers,)
    with fork_rng(config.seed + 1):
        return PretrainingModel(network, masked_layers)


def _measure_activation_bytes(model: PretrainingModel, config: PretrainingConfig) -> int:
    """Extrapolate from what autograd saves in the last step, at a batch size of 1."""
    parameters = {parameter.data_ptr() for parameter in model.parameters()}
    saved: dict[int, Tensor] = {}
    batch = sample_batches(config.model_copy(update={"batch_size": 1}), config.steps)[0]
    with torch.autograd.graph.saved_tensors_hooks(
        lambda x: saved.update({x.data_ptr(): x.detach()}), lambda x: x
    ):
        model(move_to_device(batch, next(model.parameters()).device))
    return config.batch_size * sum(
        x.nbytes for address, x in saved.items() if address not in parameters
    )


def _train(
    model: PretrainingModel,
    config: PretrainingConfig,
    directory: Path,
    context: DistributedContext,
    workers: int,
    reporter: Reporter,
) -> None:
    network, device = model.network, next(model.parameters()).device
    compute = "float16" if device.type == "cuda" else "float32"
    model.accelerate(compute, is_compiled=should_compile(device, config.steps * config.batch_size))
    objective = PretrainingObjective()
    learner = Learner(
        "The network",
        model,
        objective,
        get_block_matrices(network),
        steps=config.steps,
        learning_rate=config.learning_rate,
        weight_decay=_WEIGHT_DECAY,
        schedule="trapezoid",
        compute=compute,
    )
    curve: list[list[float]] = []
    if state := load_state(directory):
        network.load_state_dict(state["weights"])
        model.heads.load_state_dict(state.get("heads", {}))
        # Release 0.1 stored one number per step: the label loss.
        curve = [row if isinstance(row, list) else [row, row, 0] for row in state["losses"]]
        learner.load_state_dict(state, len(curve))

    trainer, timer = Trainer([learner], context), CheckpointTimer()
    checkpoints = config.checkpoints(directory) if context.is_main_process else {}
    local_tables = slice(context.rank, None, context.world_size)
    steps = range(learner.step, config.steps)
    for step, batches in zip(
        steps, load_batches(partial(sample_batches, config), steps, workers), strict=True
    ):
        if step in checkpoints:
            save_network(network, checkpoints[step])
        local_batches = [batch for batch in select_tables(batches, local_tables) if len(batch[0])]
        trainer.step(move_to_device(local_batches, device))

        should_save = context.is_main_process and timer.is_due()
        if should_save or device.type == "cpu" or (step + 1) % _LOG_INTERVAL == 0:
            curve += learner.read_metrics()
            loss = np.mean([row[0] for row in curve[-_LOG_INTERVAL:]])
            reporter.advance("Pretraining", step + 1, config.steps, f"loss {loss:.3f}")
        if should_save:
            weights = {"weights": network.state_dict(), "heads": model.heads.state_dict()}
            save_state(directory, weights | learner.state_dict() | {"losses": curve})

    curve += learner.read_metrics()
    if context.is_main_process:
        frame = pd.DataFrame(curve, range(1, len(curve) + 1), objective.metric_names)
        write_text(directory / "curve.csv", frame.to_csv(index_label="step", float_format="%.6f"))
        save_network(network, directory / MODEL_FILE)
        (directory / STATE_FILE).unlink(missing_ok=True)
