"""The interface of a probe. `probekit.data.batch` defines the axis letters in names."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import ClassVar

from torch import Tensor, nn

from probekit.data.probe_target import GRAPH_INFO, TargetInfo
from probekit.data.tables import Table
from probekit.models.base import Encoder
from probekit.probes.options import ProbeOptions


@dataclass(frozen=True)
class Activations:
    """A batch of tables of one shape. `activations[layer]` is [B, R, V, W].

    Attributes:
        tokens: [B, R, T, W] by layer: the variables' tokens, then any target token.
        variables: The variable count V.
        tables: The tables themselves. Only `Probe.calibrate` is given them.
    """

    tokens: dict[int, Tensor]
    variables: int
    tables: Sequence[Table] = ()

    def __getitem__(self, layer: int) -> Tensor:
        return self.tokens[layer][:, :, : self.variables]


@dataclass(frozen=True)
class ProbeSetup:
    """What a probe is built from.

    Attributes:
        layer: The key of its activations. With a hook point, it is the hook point's layer.
        width: Of those activations.
        encoder: Loads the frozen encoder, for a probe that needs it.
        options: An instance of the probe's `Options`.
        target: The level, kind and classes of what it decodes.
    """

    layer: int
    width: int
    encoder: Callable[[], Encoder]
    options: ProbeOptions = field(default_factory=ProbeOptions)
    target: TargetInfo = GRAPH_INFO


class Probe(nn.Module):
    """Maps activations to a target's logits or values. A subclass writes `__init__` and `forward`.

    Attributes:
        Options: Override it with a subclass of `ProbeOptions` to add settings.
        layers: The encoder layers that it reads.
        max_variables: The widest table that it takes, if there is a limit.
        is_pure: Set it if `forward` has no side effect, no randomness and no host
            synchronization. It is then run on several CPU threads at once, or as a CUDA graph.
        is_compiled: Set by the trainer, for a probe that can compile its repeated parts.
    """

    Options: ClassVar[type[ProbeOptions]] = ProbeOptions
    layers: tuple[int, ...]
    max_variables: int | None = None
    is_pure: bool = False
    is_compiled: bool = False

    def __init_subclass__(cls) -> None:
        cls.is_pure = vars(cls).get("is_pure", False)  # a subclass can override any method

    def __init__(self, setup: ProbeSetup) -> None:
        super().__init__()
        self.layers = (setup.layer,)

    def forward(self, activations: Activations) -> Tensor:
        """Return [B] per table, [B, V] per variable, [B, R, V] per cell, or [B, V, V] per pair.

        These are standardized values, or logits. Three or more classes add a last axis. For a
        graph, [i, j] means i → j and the diagonal is ignored. In training it may return
        [K, B, ...]: intermediate outputs, then the final ones.
        """
        raise NotImplementedError

    def calibrate(self, sample: Sequence[Activations]) -> None:
        """Set buffers from the first training tables, once, before any step."""

    def hidden_matrices(self) -> list[nn.Parameter]:
        """The parameters that Muon may train: by default, the weights of the wider layers."""
        weights = (m.weight for m in self.modules() if isinstance(m, nn.Linear))
        return [w for w in weights if isinstance(w, nn.Parameter) and min(w.shape) >= 8]
