"""The tuned lens (Belrose et al., 2023): an affine map from each layer to the head's input."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn
from torch.nn.functional import kl_div

from probekit.analysis.moments import Moments
from probekit.models.inputs import TARGET

if TYPE_CHECKING:  # importing tabpfn takes seconds, and drawing a report does not need it
    from probekit.models.hooked_model import HookedModel
    from probekit.models.inputs import ModelInput
    from probekit.models.trace import Trace

_RIDGE_PENALTY, _LEARNING_RATE = 1e-3, 0.3  # the rate is divided by the width


def _select_head_inputs(trace: Trace, layer: int) -> Tensor:
    """Return [samples, W]: the test rows' target token if there is one, and else every token."""
    cells_RTW, task = trace.layers[layer], trace.task
    has_target_token = task.tokens[-1] == (TARGET,)
    return cells_RTW[task.test_rows, -1] if has_target_token else cells_RTW.flatten(0, 1)


class _Translator(nn.Module):
    """The least-squares map to the last layer, plus a trained correction in standardized units."""

    def __init__(self, moments: Moments) -> None:
        super().__init__()
        self.weights, self.bias = (each.float() for each in moments.fit_ridge(_RIDGE_PENALTY))
        self.center = moments.mean[: moments.width].float()
        variances = (moments.scatter.diagonal() / moments.count).view(2, -1).mean(1)
        self.input_scale, self.output_scale = variances.sqrt().clamp_min(1e-4).float()
        self.correction = nn.Parameter(torch.zeros_like(self.weights))
        self.offset = nn.Parameter(torch.zeros_like(self.bias))

    def forward(self, cells: Tensor) -> Tensor:
        correction = (cells - self.center) / self.input_scale @ self.correction + self.offset
        return cells @ self.weights + self.bias + self.output_scale * correction


class TunedLens:
    """Fits each readable layer's map to reproduce the model's own predictions on `tasks`.

    A first pass over the tasks solves least squares. A second takes one step for each task on the
    KL divergence from the final prediction. No test label is used.
    """

    def __init__(self, model: HookedModel, tasks: Sequence[ModelInput]) -> None:
        self.encoder, layers = model.encoder, model.encoder.head_layers[:-1]
        moments = {layer: Moments() for layer in layers}
        for trace in map(model.run, tasks):
            for layer in layers:
                moments[layer].update(*(_select_head_inputs(trace, each) for each in (layer, -1)))
        self.translators = {layer: _Translator(moments[layer]) for layer in layers}
        if layers:
            self._minimize_divergence(model, tasks)

    @torch.enable_grad()
    def _minimize_divergence(self, model: HookedModel, tasks: Sequence[ModelInput]) -> None:
        parameters = nn.ModuleList(self.translators.values()).parameters()
        optimizer = torch.optim.Adam(parameters, _LEARNING_RATE / model.info.get_width(-1))
        schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, len(tasks))
        for trace in map(model.run, tasks):
            expected = trace.logits().log_softmax(-1)
            for layer in self.translators:
                actual = self.compute_logits(trace, layer).log_softmax(-1)
                kl_div(actual, expected, reduction="batchmean", log_target=True).backward()
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()

    def compute_logits(self, trace: Trace, layer: int) -> Tensor:
        """Return the logits [test rows, classes] that the lens reads from `layer` of `trace`."""
        if layer not in self.translators:
            return trace.logits(layer)
        return trace.decode(self.translators[layer](trace.layers[layer]))
