"""Measure whether a model uses a variable's causal role, by patching cells and erasing roles."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from probekit.analysis.measurements import Row
from probekit.analysis.moments import LeaceEraser, Moments
from probekit.analysis.readout import (
    RoleReadout,
    compute_dependence_features,
    compute_token_features,
    plant_roles,
)
from probekit.analysis.roles import ROLES, RoleTask
from probekit.data.tables import Floats
from probekit.models import edits

if TYPE_CHECKING:  # importing tabpfn takes seconds, and drawing a report does not need it
    from probekit.models.hooked_model import HookedModel
    from probekit.models.inputs import ModelInput

ERASED, RANDOM_SUBSPACE, SHUFFLED = "roles", "random subspace", "shuffled roles"


@dataclass(frozen=True)
class RoleCode:
    """One layer's LEACE eraser of roles, and its read-outs by the measure that they report.

    `shuffled` erases randomly permuted roles. LEACE also removes directions that match the roles
    by chance, and unlike a random subspace those are directions that the model uses.
    """

    eraser: LeaceEraser
    shuffled: LeaceEraser
    readouts: dict[str, RoleReadout]


def _select_input_cells(task: ModelInput) -> tuple[slice, slice]:
    return slice(task.train_rows.start, None), slice(-1)


def _compute_features(cells_RTW: Tensor, task: RoleTask, dependence: Floats) -> dict[str, Floats]:
    """Use the training rows, in which the target's token holds the label."""
    cells_RTW = cells_RTW[task.task.train_rows]
    return {
        "decodable": compute_token_features(cells_RTW),
        "planted": compute_token_features(plant_roles(cells_RTW, task.roles)),
        "dependence": dependence,
    }


def fit_role_codes(
    model: HookedModel, tasks: Iterable[RoleTask], layers: Sequence[int], seed: int = 0
) -> dict[int, RoleCode]:
    """Fit each layer's erasers and read-outs on training `tasks`. `seed` shuffles the control."""
    fitters = {layer: (Moments(), Moments()) for layer in layers}
    features: dict[int, dict[str, list[Floats]]] = {layer: defaultdict(list) for layer in layers}
    rng, roles = np.random.default_rng(seed), []
    for task in tasks:
        roles.append(task.roles)
        trace = model.run(task.task, last_layer=max(layers))
        dependence = compute_dependence_features(task)
        one_hot = torch.from_numpy(task.roles[:, None] == np.array(ROLES)).to(model.device)
        shuffled = one_hot[rng.permutation(len(one_hot)).tolist()]
        for layer in layers:
            cells = trace.layers[layer][_select_input_cells(task.task)]
            for fitter, labels in zip(fitters[layer], (one_hot, shuffled), strict=True):
                fitter.update(cells.flatten(0, 1), labels.repeat(len(cells), 1))
            for measure, values in _compute_features(trace.layers[layer], task, dependence).items():
                features[layer][measure].append(values)
    return {
        layer: RoleCode(
            true_fitter.fit_eraser(),
            shuffled_fitter.fit_eraser(),
            {name: RoleReadout.fit(values, roles) for name, values in features[layer].items()},
        )
        for layer, (true_fitter, shuffled_fitter) in fitters.items()
    }


def decode_roles(
    layers: Sequence[Tensor], task: RoleTask, codes: dict[int, RoleCode]
) -> Iterator[Row]:
    """Yield each role's AUROC at each layer of `codes`, from the `layers` of the task's trace.

    The measure `decodable` reads the tokens, `planted` reads them with a known code added, and
    `dependence` reads only the table's correlations with the target.
    """
    dependence = compute_dependence_features(task)
    for layer, code in codes.items():
        for measure, features in _compute_features(layers[layer], task, dependence).items():
            for role, auroc in code.readouts[measure].score(features, task.roles).items():
                yield {"layer": layer, "measure": measure, "condition": role, "value": auroc}


def intervene(
    model: HookedModel, task: RoleTask, codes: dict[int, RoleCode], seed: int = 0
) -> Iterator[Row]:
    """Yield the rows of `decode_roles`, and the loss that each edit adds at each layer of `codes`.

    Patching gives one variable of a role the cells of other test rows, which is a donor table from
    the same SCM with the same training rows. Erasing applies to every input cell.
    """
    model_input, rng = task.task, np.random.default_rng(seed)
    clean = model.run(model_input)
    yield from decode_roles(clean.layers, task, codes)
    clean_loss, (rows, tokens) = clean.loss(task.test_labels), _select_input_cells(model_input)
    (test_input,) = model.encoder.cache_training_rows([model_input])
    clean_traces = {"patched": model.run(test_input), "erased": clean}
    patched_tokens = {
        role: int(rng.choice(np.flatnonzero(task.roles == role)))
        for role in ROLES
        if role in task.roles
    }
    for layer, code in codes.items():
        point, test_rows = f"{layer}.output", test_input.test_rows
        directions = torch.from_numpy(rng.normal(size=(code.eraser.rank, model.info.width)))
        subspaces: dict[str, Any] = {
            ERASED: code.eraser,
            RANDOM_SUBSPACE: directions,
            SHUFFLED: code.shuffled,
        }
        selection: dict[str, Any] = {"center": code.eraser.center, "rows": rows, "tokens": tokens}
        conditions = {
            ("patched", role): edits.resample(point, tokens=[token], rows=test_rows, seed=seed)
            for role, token in patched_tokens.items()
        } | {
            ("erased", name): edits.erase(point, subspace, **selection)
            for name, subspace in subspaces.items()
        }
        for (measure, condition), edit in conditions.items():
            reuse = clean_traces[measure]
            with model.editing(edit):
                added_loss = model.run(reuse.task, reuse=reuse).loss(task.test_labels) - clean_loss
            yield {"layer": layer, "measure": measure, "condition": condition, "value": added_loss}


def apply_logit_lens(model: HookedModel, task: RoleTask) -> Iterator[Row]:
    """Yield the loss, and a classifier's accuracy, of the model's own head on each layer."""
    trace = model.run(task.task)
    for layer in model.encoder.head_layers:
        yield {"layer": layer, "measure": "loss", "value": trace.loss(task.test_labels, layer)}
        if task.task.classes is not None:
            accuracy = np.mean(trace.predict(layer) == task.test_labels)
            yield {"layer": layer, "measure": "accuracy", "value": accuracy}
