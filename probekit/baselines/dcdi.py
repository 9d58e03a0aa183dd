"""DCDI-G (Brouillard et al., 2020), for perfect interventions with known targets.

Each variable is Gaussian around an MLP of its parents, which a sampled mask selects. An augmented
Lagrangian drives the masks' probabilities to a DAG. Axes: V variables, N rows, H hidden units.
"""

import math

import torch
from numpy.random import Generator
from torch import Tensor, nn

from probekit.data.graphs import acyclic_graph
from probekit.data.preprocessing import standardize
from probekit.data.tables import Bools, Floats
from probekit.devices import fork_rng

_HIDDEN_WIDTH, _BATCH_SIZE, _LEARNING_RATE = 16, 64, 1e-2
_SPARSITY = 0.1  # per expected edge, in nats per row
_INITIAL_MU, _MU_GROWTH, _MAX_CYCLICITY_RATIO = 1e-3, 4.0, 0.5
_STEPS_PER_CHECK, _MAX_CHECKS = 100, 200
_VALIDATION_FRACTION = 0.2


class _Model(nn.Module):
    def __init__(self, variable_count: int) -> None:
        super().__init__()
        shapes = [
            (variable_count, _HIDDEN_WIDTH),
            (_HIDDEN_WIDTH, _HIDDEN_WIDTH),
            (_HIDDEN_WIDTH, 1),
        ]
        self.weights = nn.ParameterList(
            torch.randn(variable_count, *shape) * math.sqrt(2 / sum(shape)) for shape in shapes
        )
        self.biases = nn.ParameterList(torch.zeros(variable_count, 1, shape[1]) for shape in shapes)
        self.log_scale = nn.Parameter(torch.zeros(variable_count, 1))
        self.logits = nn.Parameter(
            torch.full((variable_count, variable_count), 3.0)
        )  # [effect, cause]
        self.allowed = 1 - torch.eye(variable_count)

    def compute_probabilities(self) -> Tensor:
        return self.logits.sigmoid() * self.allowed

    def compute_cyclicity(self) -> Tensor:
        """Zero exactly for a DAG. It is scaled to be at most 1, so that μ suits any width."""
        variable_count = len(self.allowed)
        cycle_weight = (
            torch.linalg.matrix_exp(self.compute_probabilities().double()).trace() - variable_count
        )
        return cycle_weight.log1p().float() / variable_count

    def compute_loss(self, rows_NV: Tensor, free_NV: Tensor) -> Tensor:
        """Return the negative log-likelihood of non-intervened cells, plus an edge penalty."""
        variable_count = len(self.allowed)
        noise = torch.rand(variable_count, len(rows_NV), variable_count).logit(1e-6)
        soft = (self.logits[:, None] + noise).sigmoid()
        masks = (soft.round() - soft).detach() + soft  # 0 or 1, with the soft mask's gradient
        hidden = masks * self.allowed[:, None] * rows_NV
        for index, (weight, bias) in enumerate(zip(self.weights, self.biases, strict=True)):
            hidden = nn.functional.leaky_relu(hidden) if index else hidden
            hidden = torch.baddbmm(bias, hidden, weight)
        errors_VN = (rows_NV.T - hidden[..., 0]) * (-self.log_scale).exp()
        negative_log_likelihood = ((errors_VN.square() / 2 + self.log_scale) * free_NV.T).mean()
        return (
            negative_log_likelihood
            + _SPARSITY * self.compute_probabilities().sum() / variable_count
        )


def fit(values: Floats, intervened: Bools, rng: Generator) -> Floats:
    rows = torch.tensor(standardize(values), dtype=torch.float32)
    free = torch.tensor(~intervened, dtype=torch.float32)
    # A resample repeats rows, and a row's copies must stay on one side of the split.
    distinct, row_ids = rows.unique(dim=0, return_inverse=True)
    validation = torch.from_numpy(
        rng.permutation(len(distinct)) < _VALIDATION_FRACTION * len(distinct)
    )
    validation = validation[row_ids]
    with fork_rng(int(rng.integers(2**31))):
        model = _Model(values.shape[1])
        _optimize(
            model, (rows[~validation], free[~validation]), (rows[validation], free[validation])
        )
    return acyclic_graph(model.compute_probabilities().detach().T.double().numpy(), 0.5).astype(
        float
    )


def _optimize(
    model: _Model, train: tuple[Tensor, Tensor], validation: tuple[Tensor, Tensor]
) -> None:
    """Solve one penalized problem after another, until the likely edges form a DAG."""
    optimizer = torch.optim.RMSprop(model.parameters(), _LEARNING_RATE, foreach=True)
    gamma, mu, best, last_cyclicity = 0.0, _INITIAL_MU, math.inf, math.inf

    def compute_objective(rows: Tensor, free: Tensor) -> Tensor:
        cyclicity = model.compute_cyclicity()
        return model.compute_loss(rows, free) + gamma * cyclicity + mu * cyclicity**2 / 2

    for _ in range(_MAX_CHECKS):
        for batch in torch.randint(len(train[0]), (_STEPS_PER_CHECK, _BATCH_SIZE)):
            optimizer.zero_grad()
            compute_objective(train[0][batch], train[1][batch]).backward()
            optimizer.step()
        with torch.no_grad():
            score, cyclicity = (
                compute_objective(*validation).item(),
                model.compute_cyclicity().item(),
            )
            probabilities = model.compute_probabilities().double().numpy()
        if not math.isfinite(score):
            raise FloatingPointError("the likelihood is not finite")
        if score < best:
            best = score
        elif acyclic_graph(probabilities, 0.5).sum() == (probabilities >= 0.5).sum():
            return
        else:
            gamma += mu * cyclicity
            mu *= _MU_GROWTH if cyclicity > _MAX_CYCLICITY_RATIO * last_cyclicity else 1
            best, last_cyclicity = math.inf, cyclicity
