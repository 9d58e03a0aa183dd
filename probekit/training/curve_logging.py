"""Log a run's curve to TensorBoard."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

from probekit.errors import ProbekitError


def require_tensorboard() -> None:
    if find_spec("tensorboard") is None:
        raise ProbekitError(
            "`tensorboard=True` needs the package tensorboard. Install it with pip."
        )


@contextmanager
def open_tensorboard(directory: Path, step: int) -> Iterator[Callable[[Mapping[str, float]], None]]:
    """Yield a function that logs a curve point to `directory`/tensorboard.

    Points after `step`, which an interrupted job may have logged, are discarded.
    """
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter(directory / "tensorboard", purge_step=step + 1) as writer:

        def log_point(point: Mapping[str, float]) -> None:
            for name, value in point.items():
                if name != "step" and math.isfinite(value):
                    writer.add_scalar(name, value, int(point["step"]))
            writer.flush()

        yield log_point
