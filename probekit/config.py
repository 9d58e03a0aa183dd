"""Validated settings, their fingerprints, and the JSON records that describe directories."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    SerializationInfo,
    SerializerFunctionWrapHandler,
    ValidationError,
    model_serializer,
)

from probekit.errors import ProbekitError
from probekit.storage import write_text

_IDENTITY_CONTEXT = "identity"


@contextmanager
def _convert_validation_error() -> Iterator[None]:
    """Raise pydantic's errors as a `ProbekitError` of one line."""
    try:
        yield
    except ValidationError as error:
        problems = (
            ": ".join(filter(None, [".".join(map(str, problem["loc"])), problem["msg"]]))
            for problem in error.errors()
        )
        raise ProbekitError("; ".join(problems).replace("Value error, ", "") + ".") from error


class Config(BaseModel):
    """Frozen settings. An unknown key or an invalid value raises `ProbekitError`.

    `V1_FIELDS` lists the fields that format version 1 hashed, and never changes. Any other field
    enters a fingerprint only when it differs from its default, so a new field leaves the
    fingerprints of stored work as they are. Its default must reproduce the earlier behavior.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)
    V1_FIELDS: ClassVar[str] = ""

    if not TYPE_CHECKING:

        def __init__(self, /, **fields):
            with _convert_validation_error():
                super().__init__(**fields)

        __init__.__pydantic_base_init__ = True  # nested models keep pydantic's error locations

        @classmethod
        def model_validate(cls, *arguments, **options):
            with _convert_validation_error():
                return super().model_validate(*arguments, **options)

    @model_serializer(mode="wrap")
    def _serialize(self, serialize: SerializerFunctionWrapHandler, info: SerializationInfo) -> Any:
        content = serialize(self)
        if info.context == _IDENTITY_CONTEXT:
            for name, field in type(self).model_fields.items():
                is_default = getattr(self, name) == field.get_default(call_default_factory=True)
                if is_default and name not in self.V1_FIELDS.split():
                    content.pop(name, None)
        return content

    def dump_identity(self, **options: Any) -> dict[str, Any]:
        """Return the input of a fingerprint. `options` are those of `model_dump`."""
        return self.model_dump(context=_IDENTITY_CONTEXT, **options)


class Record(Config):
    """The JSON file `FILE`, which marks a directory as a `KIND`."""

    FILE: ClassVar[str]
    KIND: ClassVar[str]
    format_version: int = 1

    @classmethod
    def exists(cls, directory: Path) -> bool:
        return (directory / cls.FILE).is_file()

    @classmethod
    def read(cls, directory: Path) -> Self:
        """Raise `ProbekitError` if the record is missing, damaged or from a newer release."""
        path = directory / cls.FILE
        if not path.is_file():
            raise ProbekitError(f"{directory} is not a {cls.KIND}: it has no {cls.FILE}.")
        try:
            content = json.loads(path.read_bytes())
            if content["format_version"] <= cls.model_fields["format_version"].default:
                return cls.model_validate(content)
        except (ValueError, KeyError, TypeError) as error:
            cause = str(error).rstrip(".") if isinstance(error, ProbekitError) else repr(error)
            raise ProbekitError(
                f"{path} is damaged ({cause}). Restore it, or create the {cls.KIND} again."
            ) from error
        raise ProbekitError(
            f"{directory} has format version {content['format_version']}, which is newer "
            "than this probekit can read. Upgrade probekit."
        )

    def write(self, directory: Path) -> None:
        write_text(directory / self.FILE, self.model_dump_json(indent=2) + "\n")

    @classmethod
    def find(cls, directory: Path) -> Self | None:
        """Return the record, or None for an absent or empty directory. Refuse other content."""
        if cls.exists(directory):
            return cls.read(directory)
        if directory.is_file() or any(not p.name.startswith(".") for p in directory.glob("*")):
            raise ProbekitError(
                f"{directory} exists and is not a {cls.KIND}. Choose another `out`."
            )
        return None


def compute_digest(*parts: bytes) -> str:
    """Return the first 16 hexadecimal digits of the SHA-256 of the concatenated parts."""
    return hashlib.sha256(b"".join(parts)).hexdigest()[:16]


def compute_fingerprint(content: Any) -> str:
    """Return a digest of JSON-like content that ignores the order of keys."""
    return compute_digest(json.dumps(content, sort_keys=True).encode())


def diff_configs(stored: dict[str, Any], requested: dict[str, Any], prefix: str = "") -> list[str]:
    """Describe each setting that differs, as `name is stored, not requested`."""
    differences = []
    for key in stored | requested:
        old, new = (each.get(key, "the default") for each in (stored, requested))
        if isinstance(old, dict) and isinstance(new, dict):
            differences += diff_configs(old, new, f"{prefix}{key}.")
        elif old != new:
            old, new = ("set" if isinstance(value, dict) else value for value in (old, new))
            differences.append(f"{prefix}{key} is {old}, not {new}")
    return differences


def check_config_matches(
    directory: Path, kind: str, stored: dict[str, Any], requested: dict[str, Any]
) -> None:
    """Raise `ProbekitError` if the `kind` in `directory` has other settings than `requested`."""
    if differences := diff_configs(stored, requested):
        raise ProbekitError(
            f"{directory} holds another {kind}: its {'; '.join(differences[:4])}. "
            "Choose another `out`, or delete that directory."
        )
