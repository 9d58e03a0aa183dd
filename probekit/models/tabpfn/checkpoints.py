"""Build, load and save tabpfn's own networks."""

import copy
import dataclasses
import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tabpfn.architectures import ARCHITECTURES as MODULES
from tabpfn.architectures.shared.bar_distribution import FullSupportBarDistribution
from tabpfn.checkpoint import Checkpoint
from tabpfn.model_loading import load_model
from torch import nn

from probekit.devices import fork_rng
from probekit.errors import ProbekitError
from probekit.storage import write_atomically

# The architectures that have a token for each cell.
ARCHITECTURES = ("tabpfn_v2", "tabpfn_v2_5", "tabpfn_v2_6")
STAGED_ARCHITECTURES = ("tabpfn_v3", "tabpfn_v3_5")
_STAGED_BUCKET_COUNT = 5000  # they build a regression head's borders even in a classifier
# One of tabpfn's modules, with its checkpoint's `architecture_name` and `config` as attributes.
# A regressor also has its `criterion`.
type Network = Any


def _attach_metadata(network: Network, architecture: str, config: Any) -> Network:
    network.architecture_name, network.config = architecture, dataclasses.asdict(config)
    network.seed = getattr(network, "seed", 0)  # of the column embeddings; only v2 reads it
    return network


def create_network(architecture: str = "tabpfn_v2", *, seed: int = 0, **shape: int) -> Network:
    """Return an untrained classifier as tabpfn initializes it, by default in its usual shape."""
    module = MODULES[architecture]
    buckets = {"num_buckets": _STAGED_BUCKET_COUNT} if architecture in STAGED_ARCHITECTURES else {}
    config = module.parse_config({"max_num_classes": 10} | buckets | shape)[0]
    with fork_rng(seed):
        return _attach_metadata(module.get_architecture(config), architecture, config)


def is_regressor(network: Network) -> bool:
    return hasattr(network, "criterion")


def get_block_matrices(network: Network) -> list[nn.Parameter]:
    return [parameter for parameter in network.blocks.parameters() if parameter.ndim == 2]


def count_heads(network: Network) -> int:
    block: Any = network.blocks[0]
    return int(block.per_column_attention_between_cells.num_heads)


def save_network(network: Network, path: Path) -> None:
    """Write a checkpoint that the stock `TabPFNClassifier(model_path=path)` opens."""
    weights = {name: tensor.cpu() for name, tensor in network.state_dict().items()}
    metadata = {"architecture_name": network.architecture_name, "config": network.config}
    with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        torch.save({"state_dict": weights} | metadata, file)


@contextmanager
def convert_checkpoint_errors(path: Path) -> Iterator[None]:
    """Raise any failure to read or build the model in `path` as a `ProbekitError`."""
    try:
        yield
    except ProbekitError:
        raise
    except Exception as error:  # the exception type depends on how the file is invalid
        raise ProbekitError(
            f"{path} is not a TabPFN checkpoint that tabpfn can open, nor one of TabICL "
            f"({type(error).__name__}). Give the path of a .ckpt file, or use `encoder=small`."
        ) from error


def read_checkpoint(path: Path) -> dict[str, Any]:
    """Return a file's `state_dict` and metadata. This reads weights only, and runs no code."""
    with convert_checkpoint_errors(path):
        return dict(Checkpoint(path).load())


def build_staged_network(content: dict[str, Any]) -> Network:
    """Build v3 or v3.5. tabpfn's loader follows links, and then misreads a downloaded file."""
    network = create_network(content["architecture_name"], **content["config"])
    weights = content["state_dict"]
    network.load_state_dict({k: v for k, v in weights.items() if not k.startswith("criterion.")})
    if getattr(network, "task_type", None) == "regression":
        borders = weights.get("criterion.borders", network.regression_borders)
        network.criterion = FullSupportBarDistribution(borders)
    return network


def load_network(path: Path, content: dict[str, Any] | None = None) -> Network:
    """Open a checkpoint of one of `ARCHITECTURES`. `content` is its `read_checkpoint`, if known."""
    content = content or read_checkpoint(path)
    with convert_checkpoint_errors(path):
        architecture = content.get("architecture_name", "tabpfn_v2")
        architecture = "tabpfn_v2_5" if architecture == "base" else architecture  # its old name
        if architecture in ARCHITECTURES:
            has_regression_head = not content["config"]["max_num_classes"]
            loaded = load_model(
                path=path, estimator_type="regressor" if has_regression_head else "classifier"
            )
            # The loader may return one cached instance to all callers.
            network, criterion, config = copy.deepcopy(loaded[:3])
    if architecture not in ARCHITECTURES or network.features_per_group < 2:
        raise ProbekitError(
            f"{path} holds a model ({architecture}) in which probekit cannot give each variable "
            "one token at every layer. Use a TabPFN v2, v2.5 or v2.6 checkpoint that embeds two or "
            "more features in a token."
        )
    if has_regression_head:
        network.criterion = criterion
    return _attach_metadata(network, architecture, config)


@torch.no_grad()
def reinitialize_weights(network: Network, seed: int) -> None:
    """Draw every weight afresh, at the scale that torch or tabpfn gives that kind of matrix.

    That includes the output projections. tabpfn starts them at zero, so the layers of a merely
    untrained network all give the same output.
    """
    rng = np.random.default_rng(seed)
    for name, module in network.named_modules():
        if isinstance(module, nn.Linear):
            is_glorot = name.endswith(("q_projection", "k_projection", "v_projection"))
            bound = np.sqrt((3 if is_glorot else 1) / module.in_features)
            for parameter in module.parameters():
                parameter.copy_(torch.from_numpy(rng.uniform(-bound, bound, parameter.shape)))
        elif isinstance(module, nn.RMSNorm):
            module.reset_parameters()
        elif name == "add_thinking_rows":
            for parameter in module.parameters():
                parameter.copy_(torch.from_numpy(rng.normal(size=parameter.shape)))


@torch.no_grad()
def silence_blocks(network: Network) -> None:
    """Zero each block's output projections, as tabpfn initializes them: blocks only normalize."""
    for name, module in network.blocks.named_modules():
        if name.endswith(("out_projection", "mlp.2")):
            module.weight.zero_()
        elif isinstance(module, nn.RMSNorm):
            module.reset_parameters()


def digest_weights(network: Network) -> str:
    """Equal for networks that compute the same, whatever the file's name or key layout."""
    digest = hashlib.sha256(f"{count_heads(network)} heads, seed {network.seed}".encode())
    for name, tensor in sorted(network.state_dict().items()):
        digest.update(name.encode())
        digest.update(tensor.cpu().contiguous().numpy().astype("<f4", copy=False).tobytes())
    return digest.hexdigest()[:16]
