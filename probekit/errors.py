"""The exception for invalid input."""

from typing import Any


class ProbekitError(ValueError):
    """Invalid input or an unusable file. The message names the cause and the remedy.

    A message writes a parameter in backticks, as `learning_rate` or `encoder=mini`. The command
    line prints those as its own options.
    """


def check_type(parameter: str, value: object, expected: Any, factory: str | None = None) -> None:
    """Raise `ProbekitError` unless `value` is an `expected`, which probekit's `factory` returns."""
    if not isinstance(value, expected):
        description = (
            f"the result of {factory}()" if factory else getattr(expected, "__name__", expected)
        )
        raise ProbekitError(
            f"`{parameter}` has type {type(value).__name__}; expected {description}."
        )
