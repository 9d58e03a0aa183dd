"""Edits to the encoder, as text that a provenance can store."""

from collections.abc import Callable, Sequence

from probekit.errors import ProbekitError, check_type
from probekit.models import edits as edit_functions
from probekit.models.edits import Edit
from probekit.plugins import digest_code

_FACTORIES: dict[str, Callable[[str], Edit]] = {
    "zero": edit_functions.zero,
    "mean": edit_functions.mean,
    "resample": edit_functions.resample,
}
_OBJECT_PREFIX = "custom:"


def _parse_edit(text: str) -> Edit:
    operation, _, argument = text.partition(":")
    if operation == "skip" and argument.isdecimal():
        return edit_functions.skip(int(argument))
    if operation in _FACTORIES and argument:
        return _FACTORIES[operation](argument)
    if text.startswith(_OBJECT_PREFIX):
        raise ProbekitError(
            f"The edit {text} was a Python object, which files do not store. Pass it as `edits`."
        )
    raise ProbekitError(
        f"There is no edit {text!r}. Write zero:POINT, mean:POINT, resample:POINT or skip:LAYER."
    )


def parse_edits(edits: Sequence[str | Edit]) -> tuple[Edit, ...]:
    """Return the objects for edits such as `zero:3.mlp`, or raise `ProbekitError`."""
    check_type("edits", edits, list | tuple)
    for edit in edits:
        check_type("edits", edit, str | Edit)
    return tuple(_parse_edit(edit) if isinstance(edit, str) else edit for edit in edits)


def describe_edits(edits: Sequence[str | Edit]) -> tuple[str, ...]:
    """Return each edit's text, or for an object its hook point and a digest."""
    return tuple(
        edit if isinstance(edit, str) else f"{_OBJECT_PREFIX}{edit.name}:{digest_code(edit)}"
        for edit in edits
    )
