"""The keys of activations: an integer for a layer's output, or another hook point's name."""

import re
from collections.abc import Iterable

from probekit.models.metadata import format_layers

type Key = int | str


def normalize_key(hook_point: Key) -> Key:
    """Return 6 for `6.output`, and any other hook point unchanged."""
    match = isinstance(hook_point, str) and re.fullmatch(r"(\d+)(?:\.output)?", hook_point)
    return int(match[1]) if match else hook_point


def format_key(key: Key) -> str:
    """Return the hook point's name."""
    return key if isinstance(key, str) else f"{key}.output"


def get_layer(key: Key) -> int:
    """Return the layer that a hook point belongs to, or 0 if its name starts with no number."""
    prefix = str(key).partition(".")[0]
    return int(prefix) if prefix.isdecimal() else 0


def sort_keys(keys: Iterable[Key]) -> tuple[Key, ...]:
    """Return the distinct keys by layer, with each layer's output after its inner hook points."""
    return tuple(sorted(set(keys), key=lambda k: (get_layer(k), isinstance(k, int), str(k))))


def split_keys(keys: Iterable[Key]) -> tuple[tuple[int, ...], tuple[str, ...]]:
    """Return the layers, and the names of the other hook points."""
    ordered = sort_keys(keys)
    layers = tuple(key for key in ordered if isinstance(key, int))
    return layers, tuple(key for key in ordered if isinstance(key, str))


def describe_keys(keys: Iterable[Key]) -> str:
    """Return text such as `layers 0-3 and hook points 2.mlp`."""
    layers, names = split_keys(keys)
    parts = [f"layers {format_layers(layers)}"] if layers else []
    return " and ".join(parts + ([f"hook points {','.join(names)}"] if names else [])) or "nothing"
