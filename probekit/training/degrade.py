"""Make worse weights: fine-tune an encoder until it predicts less well."""

import copy
import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np
import torch

from probekit.data.batch import move_to_device
from probekit.distributed import DistributedContext
from probekit.errors import ProbekitError
from probekit.models.tabpfn.checkpoints import Network, get_block_matrices, is_regressor
from probekit.priors.label_tasks import GROWTH_STEPS, sample_tasks
from probekit.progress import SILENT, Reporter
from probekit.training.pretraining_batches import LabelBatch, make_label_batch
from probekit.training.pretraining_objective import PretrainingModel, PretrainingObjective
from probekit.training.trainer import Learner, Trainer

# Seeds that no command accepts, so these tasks are never trained on.
STOPPING_TASKS, REPORTED_TASKS = 2**31, 2**31 + 1
_TUNING_TASKS = 2**31 + 2
_SHAPES, _TASKS_PER_SHAPE = 12, 4
_LEARNING_RATE, _STEPS_PER_CHECK, _MAX_STEPS, _BISECTION_COUNT = 2e-3, 4, 1000, 3


class EvaluationTasks:
    """Fixed classification tasks of the kind that `mini` was pretrained on."""

    def __init__(self, seed: int = REPORTED_TASKS) -> None:
        self.groups = [
            sample_tasks(seed, GROWTH_STEPS + n, _TASKS_PER_SHAPE) for n in range(_SHAPES)
        ]

    def _compute_accuracy(self, predictions: Sequence[np.ndarray]) -> float:
        pairs = zip(predictions, self.groups, strict=True)
        return float(np.mean([(p == t.labels[:, t.train_rows :]).mean() for p, t in pairs]))

    @torch.no_grad()
    def accuracy(self, network: Network) -> float:
        """Return the classifier's accuracy. Raise `ProbekitError` for a regressor."""
        if is_regressor(network):
            raise ProbekitError("Accuracy is measured on classifiers. Choose one as `encoder`.")
        model, device = PretrainingModel(network), next(network.parameters()).device
        batches = (make_label_batch(tasks, network.emsize, network.seed) for tasks in self.groups)
        logits = (model(move_to_device(batch, device)) for batch in batches)
        return self._compute_accuracy([each.argmax(-1).cpu().numpy() for each in logits])

    def majority_accuracy(self) -> float:
        """Return the accuracy of predicting the most frequent class of the training rows."""
        train_labels = (tasks.labels[:, : tasks.train_rows] for tasks in self.groups)
        modes = [np.array([[np.bincount(row).argmax()] for row in each]) for each in train_labels]
        return self._compute_accuracy(modes)


@dataclasses.dataclass(frozen=True)
class Degraded:
    network: Network
    accuracy: float  # on the tasks that decided when to stop
    steps: int


def accuracy_range(network: Network) -> tuple[float, float]:
    """Return the accuracy of the majority class, and the network's own."""
    tasks = EvaluationTasks(STOPPING_TASKS)
    return tasks.majority_accuracy(), tasks.accuracy(network)


def degrade(
    network: Network, levels: Sequence[float], *, seed: int = 0, reporter: Reporter = SILENT
) -> Iterator[Degraded]:
    """Yield a copy of the network at or just below each level of accuracy, from the highest down.

    The blocks learn to predict shuffled labels. Muon moves every block at the same rate, and the
    head is frozen, so the damage is to the representation.

    Raises:
        ProbekitError: If a level is not reached within the step limit.
    """
    network, tasks = copy.deepcopy(network).requires_grad_(False), EvaluationTasks(STOPPING_TASKS)
    network.blocks.requires_grad_(True)
    learner = Learner(
        "The degraded network",
        PretrainingModel(network),
        PretrainingObjective(),
        get_block_matrices(network),
        steps=_STEPS_PER_CHECK,
        learning_rate=_LEARNING_RATE,
        weight_decay=0,
        schedule=None,
    )
    trainer = Trainer([learner], DistributedContext())
    previous, accuracy = copy.deepcopy(network), tasks.accuracy(network)
    for index, level in enumerate(sorted(levels, reverse=True)):
        while accuracy > level:
            if learner.step >= _MAX_STEPS:
                raise ProbekitError(
                    f"Accuracy is still {accuracy:.3f} after {learner.step} steps. "
                    "Request a higher level."
                )
            previous = copy.deepcopy(network)
            for _ in range(_STEPS_PER_CHECK):
                batch = _sample_shuffled_batch(network.emsize, seed, learner.step)
                trainer.step([move_to_device(batch, learner.device)])
            learner.read_metrics()
            accuracy = tasks.accuracy(network)
            reporter.advance("Degrading", index, len(levels), f"accuracy {accuracy:.3f}")
        yield _bisect(
            previous, Degraded(copy.deepcopy(network), accuracy, learner.step), level, tasks
        )


def _sample_shuffled_batch(width: int, seed: int, step: int) -> LabelBatch:
    tasks = sample_tasks(_TUNING_TASKS + seed, GROWTH_STEPS + step, _TASKS_PER_SHAPE)
    test_labels = tasks.labels[:, tasks.train_rows :]
    test_labels[:] = np.random.default_rng([seed, step]).permuted(test_labels, axis=1)
    return make_label_batch(tasks, width, step)


@torch.no_grad()
def _bisect(above: Network, below: Degraded, level: float, tasks: EvaluationTasks) -> Degraded:
    """Bisect the line between weights on either side of the level."""
    for _ in range(_BISECTION_COUNT):
        middle = copy.deepcopy(above)
        for parameter, other in zip(middle.parameters(), below.network.parameters(), strict=True):
            parameter.lerp_(other, 0.5)
        if (accuracy := tasks.accuracy(middle)) > level:
            above = middle
        else:
            below = Degraded(middle, accuracy, below.steps)
    return below
