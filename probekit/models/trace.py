"""The recorded tensors of one run of a hooked model, and predictions from any layer."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from numpy.typing import ArrayLike, NDArray
from torch import Tensor
from torch.nn.functional import cross_entropy

from probekit.data.batch import map_tensors
from probekit.errors import ProbekitError
from probekit.models.hook_points import HookPoint
from probekit.models.inputs import ModelInput, TokenMap
from probekit.models.network_encoder import NetworkEncoder

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Recording(Mapping[str, Tensor]):
    """Tensors by hook point: [rows, tokens, width], or weights [rows, heads, tokens, keys].

    `task` names the columns in each token, and has the slices of training and test rows.
    """

    task: TokenMap

    def __init__(self, tensors: dict[str, Tensor], title: str) -> None:
        self._tensors, self.title = tensors, title

    def __getitem__(self, name: str) -> Tensor:
        if name not in self._tensors:
            raise KeyError(f"{name} was not recorded. Add it to `points`.")
        return self._tensors[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)

    def __repr__(self) -> str:
        names_by_shape: dict[tuple[int, ...], list[str]] = {}
        for name, tensor in self.items():
            names_by_shape.setdefault(tuple(tensor.shape), []).append(name)
        lines = [
            f"  {list(shape)}: "
            + ", ".join(names if len(names) <= 4 else [*names[:2], "...", names[-1]])
            for shape, names in names_by_shape.items()
        ]
        return "\n".join(
            [f"{type(self).__name__} of {self.title}, {len(self)} hook points", *lines]
        )

    def plot(self, name: str | None = None) -> Figure:
        """Draw one hook point by row and token, or by default how much each varies over rows.

        Attention weights are drawn for each head. Raise `KeyError` if `name` was not recorded.
        """
        from probekit.models.plotting import plot_recording

        return plot_recording(self, name)


class Trace(Recording):
    """The result of `HookedModel.run`. `layers[k]` is `trace["k.output"]`.

    The methods take a `layer`, the last by default. An earlier one gives the logit lens: the
    model's own head applied to that layer.
    """

    task: ModelInput

    def __init__(
        self,
        encoder: NetworkEncoder,
        task: ModelInput,
        tensors: dict[str, Tensor],
        final_logits: Tensor | None,
        *,
        edited: bool,
    ) -> None:
        super().__init__(tensors, encoder.info.name + (" (edited)" if edited else ""))
        self.encoder, self.task, self.edited = encoder, task, edited
        self.layers = [cells for name, cells in tensors.items() if HookPoint.parse(name).is_output]
        self._final_logits = final_logits

    def detach(self) -> Trace:
        """Return this trace without its autograd graph."""
        tensors, logits = map_tensors(Tensor.detach, (self._tensors, self._final_logits))
        return Trace(self.encoder, self.task, tensors, logits, edited=self.edited)

    def logits(self, layer: int = -1) -> Tensor:
        """Return [test rows, classes], or a regressor's [test rows, buckets].

        Raises:
            ProbekitError: If there are no test rows, or the head cannot read `layer`.
        """
        layer, task = layer + len(self.layers) if layer < 0 else layer, self.task
        if task.flags is not None:
            raise ProbekitError("A table has no test rows. Create the input with task().")
        readable = self.encoder.head_layers
        if layer not in readable or layer >= len(self.layers):
            raise ProbekitError(
                f"`layer` is {layer}. The head reads layers {readable[0]}-{readable[-1]}, "
                f"and this trace has layers 0-{len(self.layers) - 1}."
            )
        if self._final_logits is not None and layer == readable[-1]:
            return self._select_classes(self._final_logits)
        return self.decode(self.layers[layer])

    def decode(self, cells_RTW: Tensor) -> Tensor:
        """Return the `logits` of the model's head on any tensor of the last layer's shape."""
        return self._select_classes(self.encoder.decode(self.task, cells_RTW))

    def _select_classes(self, logits: Tensor) -> Tensor:
        count = logits.shape[1] if self.task.classes is None else len(self.task.classes)
        if logits.shape[1] < count:
            raise ProbekitError(
                f"`y_train` has {count} classes, and {self.title} {logits.shape[1]}."
            )
        return logits[:, :count]

    def predict(self, layer: int = -1) -> NDArray[Any]:
        """Return each test row's most probable class, or a regressor's mean.

        Args:
            layer: The layer that the head reads, as in `logits`.
        """
        logits, task = self.logits(layer).detach(), self.task
        if task.classes is None:
            return self.encoder.criterion.mean(logits).cpu().numpy() * task.scale + task.center
        return task.classes[logits.argmax(-1).cpu().numpy()]

    def loss(self, y_test: ArrayLike, layer: int = -1) -> float:
        """Return the mean negative log-likelihood of the test rows' targets, in nats.

        Args:
            y_test: One target for each test row.
            layer: The layer that the head reads, as in `logits`.

        Raises:
            ProbekitError: If `y_test` has another length, or a class that the training rows lack.
        """
        return self.compute_loss(self.logits(layer), y_test).item()

    def compute_loss(self, logits: Tensor, y_test: ArrayLike) -> Tensor:
        """Return `loss` of any `logits` for this task, as a differentiable scalar."""
        targets = self.task.encode_targets(y_test)
        if self.task.classes is None:
            return self.encoder.criterion(logits[:, None], targets[:, None]).mean()
        return cross_entropy(logits, targets)

    def compute_margin(self, logits: Tensor, y_test: ArrayLike) -> Tensor:
        """Return the mean of the true class's logit minus the other classes' mean logit.

        For a regressor, it is the mean product of the predicted and the true z-score. Unlike the
        loss, it has no stationary point at a calibrated model, so gradients approximate it well.
        """
        targets = self.task.encode_targets(y_test)
        if self.task.classes is None:
            return (self.encoder.criterion.mean(logits) * targets).mean()
        true_logits = logits.take_along_dim(targets[:, None], 1)
        return (true_logits - logits).sum(1).mean() / max(1, logits.shape[1] - 1)
