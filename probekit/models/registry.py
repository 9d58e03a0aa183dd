"""From an encoder's name to the encoder."""

import re
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

from probekit.devices import configure_malloc, select_device
from probekit.errors import ProbekitError
from probekit.models import tabicl
from probekit.models.base import Encoder
from probekit.models.metadata import (
    OFFICIAL,
    EncoderInfo,
    get_control_seed,
    get_default_spec,
    split_control,
)
from probekit.models.plugins import is_plugin, load_plugin
from probekit.models.precision import choose_precision
from probekit.models.raw import RawEncoder
from probekit.models.site_encoder import SiteEncoder
from probekit.models.tabpfn.adapter import TabPFNEncoder
from probekit.models.tabpfn.checkpoints import (
    ARCHITECTURES,
    STAGED_ARCHITECTURES,
    Network,
    build_staged_network,
    convert_checkpoint_errors,
    create_network,
    load_network,
    read_checkpoint,
    reinitialize_weights,
    silence_blocks,
)
from probekit.models.tabpfn.hub import RELEASES, fetch_checkpoint
from probekit.models.tabpfn.v3 import TabPFNV3Encoder

MINI = Path(__file__).with_name("mini.ckpt")
CHECKPOINTS: dict[str, Callable[[], Path]] = {
    path.stem: partial(Path, path) for path in sorted(MINI.parent.glob("*.ckpt"))
} | {name: partial(fetch_checkpoint, name) for name in RELEASES}


def load_encoder(
    spec: str | Path | None = None, *, precision: str = "auto", device: str | torch.device = "auto"
) -> Encoder:
    """Load a frozen model. This may import code, so pass only a user's own input.

    Args:
        spec: A release's name, a bundled model's name, a checkpoint's path, `module:function` or an
            entry point that returns a `ModuleEncoder`, or one of the controls `random:E`,
            `random-SEED:E`, `untrained:E` and `raw`. The default is the variable PROBEKIT_ENCODER,
            or else `tabpfn-v2`.
        precision: `float32`, `tf32`, `float16` or `bfloat16`. For TabPFN v2 to v2.6, `auto` takes a
            reduced format that the device has, if this checkpoint stays close to its float32
            results in it. For other models it is `float32`.
        device: `auto`, `cpu`, `cuda` or `cuda:N`.

    Raises:
        ProbekitError: If the model cannot be found, downloaded or opened.
    """
    return _load_encoder(str(spec or get_default_spec()), precision, device, may_import=True)


def reload_encoder(
    info: EncoderInfo,
    *,
    precision: str = "auto",
    spec: str | Path | None = None,
    device: str | torch.device = "auto",
) -> Encoder:
    """Load the encoder that a cache or run recorded, without importing anything that it names.

    `spec` is the user's name for it: a file that has moved, or a plug-in.
    """
    encoder = _load_encoder(str(spec or info.spec), precision, device, may_import=bool(spec))
    require_weights(encoder, info)
    return encoder


def require_weights(encoder: Encoder, info: EncoderInfo) -> None:
    if encoder.info.weights != info.weights:
        raise ProbekitError(
            f"This was made with the encoder {info.name} (weights {info.weights}), but "
            f"{encoder.info.spec} has other weights or code ({encoder.info.weights}). "
            "Pass the original as `encoder`, or make a new cache."
        )


def _load_encoder(
    spec: str, precision: str, device: str | torch.device, *, may_import: bool
) -> Encoder:
    configure_malloc()
    encoder = _build_encoder(spec, select_device(device), may_import=may_import)
    return encoder.configure(choose_precision(encoder, precision))


def _build_encoder(spec: str, device: torch.device, *, may_import: bool) -> Encoder:
    if spec.partition(":")[0] == "raw":
        like = spec.removeprefix("raw").removeprefix(":")
        return RawEncoder(_get_raw_width(like, may_import=may_import), device)
    prefix, rest = split_control(spec)
    encoder: SiteEncoder
    if rest not in CHECKPOINTS and is_plugin(rest):
        encoder = load_plugin(rest, device, may_import=may_import)
    else:
        network, (name, full_spec) = _open_any_network(prefix, rest), _get_name_and_spec(rest)
        architecture = getattr(network, "architecture_name", tabicl.ARCHITECTURE)
        if architecture in ARCHITECTURES:
            _apply_control(network, prefix)
            return TabPFNEncoder(
                network, name=prefix + name, spec=prefix + full_spec, device=device
            )
        adapter = TabPFNV3Encoder if architecture in STAGED_ARCHITECTURES else tabicl.TabICLEncoder
        encoder = adapter(network, name=name, spec=full_spec, device=device)
    return encoder.create_control(prefix) if prefix else encoder


def open_network(spec: str | Path | None = None) -> Network:
    """Return tabpfn's own network behind an encoder of the v2 family, without hooks."""
    prefix, rest = split_control(str(spec or get_default_spec()))
    network = (
        None if rest not in CHECKPOINTS and is_plugin(rest) else _open_any_network(prefix, rest)
    )
    if getattr(network, "architecture_name", None) not in ARCHITECTURES:
        raise ProbekitError(
            f"{rest} is not supported here. Set `encoder` to a TabPFN v2, v2.5 or v2.6."
        )
    _apply_control(network, prefix)
    return network


def _open_any_network(prefix: str, spec: str) -> Network:
    """A release's random control needs only its architecture, and so no download."""
    is_random = prefix and get_control_seed(prefix) is not None
    if is_random and spec in RELEASES and (architecture := RELEASES[spec].architecture):
        is_tabicl = architecture == tabicl.ARCHITECTURE
        return tabicl.create_tabicl() if is_tabicl else create_network(architecture)
    content = read_checkpoint(path := _find_checkpoint(spec))
    with convert_checkpoint_errors(path):
        if content.get("architecture_name") in STAGED_ARCHITECTURES:
            return build_staged_network(content)
        if tabicl.is_tabicl_checkpoint(content):
            network = tabicl.create_tabicl(**content["config"])
            network.load_state_dict(content["state_dict"])
            return network
    return load_network(path, content)


def _apply_control(network: Network, prefix: str) -> None:
    if prefix and (seed := get_control_seed(prefix)) is not None:
        reinitialize_weights(network, seed)
    elif prefix:
        silence_blocks(network)


def _find_checkpoint(spec: str) -> Path:
    if spec in CHECKPOINTS:
        return CHECKPOINTS[spec]()
    if not (path := Path(spec).expanduser()).is_file():
        raise ProbekitError(
            f"There is no encoder or file {spec!r}. Set `encoder` to one of "
            f"{', '.join(CHECKPOINTS)}, random:mini, raw, a checkpoint's path, or module:function."
        )
    return path


def _get_name_and_spec(spec: str) -> tuple[str, str]:
    if spec in CHECKPOINTS:
        return spec, spec
    path = Path(spec).expanduser().absolute()
    # A file must not be labeled as a named encoder.
    return f"file {path.name}" if path.name in CHECKPOINTS else path.name, str(path)


def _get_raw_width(like: str, *, may_import: bool) -> int:
    """`like` is a number or an encoder, by default the default encoder."""
    like = (
        re.sub(r"^(raw(:|$)|random(-\d+)?:|untrained:)", "", like or get_default_spec()) or OFFICIAL
    )
    if like.isdecimal():
        width = int(like)
    elif like not in CHECKPOINTS and is_plugin(like):
        width = load_plugin(like, torch.device("cpu"), may_import=may_import).info.width
    else:
        network = _open_any_network("random:", like)
        width = getattr(network, "emsize", None) or network.embed_dim
    if not 2 <= width <= 4096:
        raise ProbekitError(f"raw:{width} is not a usable width. Choose 2 to 4096.")
    return width
