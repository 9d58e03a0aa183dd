"""Load a user's encoder by `module:function`, by entry point, or from memory."""

import copy
import sys
from pathlib import Path

import torch

from probekit.devices import fork_rng
from probekit.errors import ProbekitError
from probekit.models.metadata import IN_MEMORY
from probekit.models.module_encoder import LIVE_ENCODERS, ModuleEncoder
from probekit.plugins import is_reference, list_entry_points, resolve

_named_specs: set[str] = set()  # by the user, in this process


def is_plugin(spec: str) -> bool:
    """Return whether `spec` names code. An existing file takes precedence."""
    if Path(spec).expanduser().is_file():
        return False
    return spec.startswith(IN_MEMORY) or is_reference(spec) or spec in list_entry_points("encoder")


def _is_imported_factory(spec: str) -> bool:
    """Return whether `spec` is imported and visibly an encoder. A file may also name `os:abort`."""
    module_name, _, attribute = spec.partition(":")
    plugin = getattr(sys.modules.get(module_name), "__dict__", {}).get(attribute)
    names = getattr(getattr(plugin, "__code__", None), "co_names", ())
    return isinstance(plugin, ModuleEncoder) or ModuleEncoder.__name__ in names


def _create_encoder(spec: str, *, may_import: bool) -> ModuleEncoder:
    if not (may_import or spec in _named_specs or _is_imported_factory(spec)):
        raise ProbekitError(
            f"This was made with the encoder {spec}, and a stored file never imports code. "
            f"If you trust that module, pass `encoder={spec}`."
        )
    with fork_rng(0):  # weights that the plug-in draws are then the same in every process
        plugin = resolve("encoder", spec, {})
        try:
            encoder = plugin() if callable(plugin) else plugin
        except ProbekitError:
            raise
        except Exception as error:  # it is the user's code
            raise ProbekitError(f"{spec}() failed: {type(error).__name__}: {error}") from error
    if not isinstance(encoder, ModuleEncoder):
        raise ProbekitError(
            f"{spec} gave a {type(encoder).__name__}; expected a probekit.ModuleEncoder."
        )
    _named_specs.add(spec)
    encoder = copy.copy(encoder)
    encoder.info = encoder.info.model_copy(update={"spec": spec})
    return encoder


def load_plugin(spec: str, device: torch.device, *, may_import: bool) -> ModuleEncoder:
    """Return the encoder `spec` on `device`. Pass `may_import=False` for a spec from a file.

    Raises:
        ProbekitError: If it cannot be imported or built, or is no longer in memory.
    """
    if not spec.startswith(IN_MEMORY):
        encoder = _create_encoder(spec, may_import=may_import)
    elif spec in LIVE_ENCODERS:
        encoder = LIVE_ENCODERS[spec]
    else:
        raise ProbekitError(
            "This was made with a ModuleEncoder that has no importable name. "
            "Pass it, or the module:function that builds it, as `encoder`."
        )
    return encoder if encoder.device == device else encoder.copy_to(device)
