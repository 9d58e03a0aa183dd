"""A discovery model's directory: `discovery.json` and `weights.safetensors`."""

from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

from pydantic import Field, NonNegativeInt, PositiveFloat

from probekit.config import Config, Record
from probekit.errors import ProbekitError

if TYPE_CHECKING:
    from probekit.discovery.network import DiscoveryNetwork

BUNDLED_MODEL = Path(__file__).parent / "bundled"
WEIGHTS_FILE = "weights.safetensors"


class DiscoveryRecipe(Config):
    """How a discovery model is trained.

    Attributes:
        prior: A built-in prior, an entry point or `module:attribute`.
        steps: The number of updates.
        seconds: A limit on the training time. The learning rate falls to 0 at whichever of
            `steps` and `seconds` is reached first.
        batch_size: The tables in a step, counted at 400 rows and 15 variables. A step has more
            small tables or fewer large ones.
        max_variables: Wider tables of the prior are skipped.
        validation_tables: The number of the prior's validation tables to score.
        initial_weights: The digest of the weights that training started from.
    """

    prior: str = "realistic"
    steps: int = Field(10_000, ge=1, le=100_000_000)
    seconds: PositiveFloat | None = None
    batch_size: int = Field(4, ge=1, le=1024)
    learning_rate: PositiveFloat = 1e-3
    max_variables: int = Field(50, ge=4, le=200)
    validation_tables: int = Field(100, ge=1, le=10_000)
    seed: NonNegativeInt = 0
    initial_weights: str | None = None


class DiscoveryConfig(Record):
    """The architecture of a discovery model, and the recipe of its last training stage."""

    FILE: ClassVar[str] = "discovery.json"
    KIND: ClassVar[str] = "discovery model"

    rounds: int = Field(4, ge=1, le=48)
    recipe: DiscoveryRecipe = DiscoveryRecipe()


def load_network(directory: Path) -> DiscoveryNetwork:
    """Return the model in `directory`, on the CPU.

    Raises:
        ProbekitError: The directory has no model, or its weights are absent or damaged.
    """
    from safetensors import SafetensorError
    from safetensors.torch import load_file

    from probekit.devices import fork_rng
    from probekit.discovery.network import DiscoveryNetwork

    with fork_rng(0):
        network = DiscoveryNetwork(DiscoveryConfig.read(directory).rounds)
    try:
        network.load_state_dict(load_file(directory / WEIGHTS_FILE))
    except (FileNotFoundError, RuntimeError, SafetensorError) as error:
        raise ProbekitError(
            f"{directory / WEIGHTS_FILE} is absent or damaged. Restore it, or finish the training."
        ) from error
    return network.eval()
