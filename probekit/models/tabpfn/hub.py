"""Locate or download the official checkpoints of TabPFN and TabICL."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal, NamedTuple

from filelock import FileLock
from huggingface_hub import (
    get_hf_file_metadata,
    hf_hub_download,
    hf_hub_url,
    try_to_load_from_cache,
)
from tabpfn.constants import ModelVersion
from tabpfn.errors import TabPFNLicenseError
from tabpfn.model_loading import download_model, get_cache_dir
from tenacity import retry, retry_if_exception, stop_after_attempt, wait_exponential

from probekit.errors import ProbekitError
from probekit.models.metadata import OFFICIAL

_HUB_TIMEOUT_SECONDS = 5
_TRANSIENT_STATUS_CODES = (408, 429, 500, 502, 503, 504)


class Release(NamedTuple):
    """An official checkpoint.

    Attributes:
        repository: The repository on the Hugging Face Hub.
        file: The file name, in the repository and in tabpfn's cache directory.
        version: TabPFN's version, or None for TabICL. From v2.5, the weights have a non-commercial
            license.
        architecture: The architecture whose default configuration matches the checkpoint,
            if any. With it, `random:` needs no download.
        task: The estimator type that the checkpoint was trained for.
    """

    repository: str
    file: str
    version: ModelVersion | None
    architecture: str | None = None
    task: Literal["classifier", "regressor"] = "classifier"


RELEASES = {
    # The base model; tabpfn defaults to a fine-tuned one.
    OFFICIAL: Release(
        "Prior-Labs/TabPFN-v2-clf", "tabpfn-v2-classifier.ckpt", ModelVersion.V2, "tabpfn_v2"
    ),
    "tabpfn-v2-regressor": Release(
        "Prior-Labs/TabPFN-v2-reg", "tabpfn-v2-regressor.ckpt", ModelVersion.V2, task="regressor"
    ),
    "tabpfn-v2.5": Release(
        "Prior-Labs/tabpfn_2_5",
        "tabpfn-v2.5-classifier-v2.5_default.ckpt",
        ModelVersion.V2_5,
        "tabpfn_v2_5",
    ),
    "tabpfn-v2.6": Release(
        "Prior-Labs/tabpfn_2_6",
        "tabpfn-v2.6-classifier-v2.6_default.ckpt",
        ModelVersion.V2_6,
        "tabpfn_v2_6",
    ),
    "tabpfn-v3": Release(
        "Prior-Labs/tabpfn_3", "tabpfn-v3-classifier-v3_default.ckpt", ModelVersion.V3, "tabpfn_v3"
    ),
    "tabpfn-v3.5": Release(
        "Prior-Labs/tabpfn_3_5",
        "tabpfn-v3.5-20260909.safetensors",
        ModelVersion.V3_5,
        "tabpfn_v3_5",
    ),
    "tabicl": Release("jingang/TabICL", "tabicl-classifier-v2-20260212.ckpt", None, "tabicl"),
}


def fetch_checkpoint(name: str) -> Path:
    """Return the path of the checkpoint `name`, and download it if no cache has it.

    The search order is tabpfn's cache directory, then the Hugging Face cache, which probekit 0.1
    downloaded into. From v2.5, tabpfn requires license acceptance before a download.

    Raises:
        ProbekitError: The download failed, or the license has not been accepted.
    """
    release = RELEASES[name]
    path = get_cache_dir() / release.file
    if path.is_file():
        return path
    if isinstance(hub_path := try_to_load_from_cache(release.repository, release.file), str):
        return Path(hub_path)
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_name(f".{path.name}.lock")):
        if not path.is_file():  # another process may have held the lock
            # tabpfn's fallback download does not write atomically.
            with TemporaryDirectory(dir=path.parent) as directory, _suppress_download_logs():
                temporary_path = Path(directory) / release.file
                try:
                    _download_release(release, temporary_path)
                except Exception as error:  # the types vary with the hub's HTTP library
                    raise ProbekitError(_format_download_error(release, error)) from error
                temporary_path.replace(path)
    return path


def _iterate_causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__


def _get_status_code(error: BaseException) -> int | None:
    """Return the HTTP status behind an error of the hub's client or of urllib, if there is one."""
    for cause in _iterate_causes(error):
        response = getattr(cause, "response", None)
        if status_code := getattr(response, "status_code", getattr(cause, "status", None)):
            return status_code
    return None


def _is_transient(error: BaseException) -> bool:
    return _get_status_code(error) in _TRANSIENT_STATUS_CODES or any(
        isinstance(cause, ConnectionResetError) for cause in _iterate_causes(error)
    )


@retry(
    retry=retry_if_exception(_is_transient),
    stop=stop_after_attempt(4),
    wait=wait_exponential(multiplier=0.5),
    reraise=True,
)
def _download_release(release: Release, path: Path) -> None:
    # Fail fast: `download_model` waits for minutes on an unreachable hub.
    get_hf_file_metadata(hf_hub_url(release.repository, release.file), timeout=_HUB_TIMEOUT_SECONDS)
    if release.version is None:
        hf_hub_download(release.repository, release.file, local_dir=path.parent)
        return
    result = download_model(
        path, version=release.version, which=release.task, model_name=release.file
    )
    if result != "ok":
        raise result[0]


@contextmanager
def _suppress_download_logs() -> Iterator[None]:
    """Drop tabpfn's log record for each failed source, which the final error repeats."""
    logger = logging.getLogger("tabpfn")
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        yield
    finally:
        logger.setLevel(level)


def _format_download_error(release: Release, error: Exception) -> str:
    status_code = _get_status_code(error)
    cause = f"HTTP {status_code}" if status_code else type(error).__name__
    hint = ""
    if isinstance(error, TabPFNLicenseError):
        cause = "license check failed"
        hint = " ".join(str(error).split()).removesuffix(".") + ". "
    elif status_code in (401, 403) and release.version not in (ModelVersion.V2, None):
        hint = "If the repository is gated, accept its terms on the hub and set HF_TOKEN. "
    if release.version not in (ModelVersion.V2, None):
        hint = f"These weights have a non-commercial license. {hint}"
    return (
        f"Could not download {release.file} from {release.repository} ({cause}). {hint}"
        "Use `encoder=small` for a bundled model, or `encoder=PATH` for a copy of that file."
    )
