"""The file from which an interrupted training job resumes, and its final weights."""

import pickle
import time
import zipfile
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from probekit.config import compute_digest
from probekit.errors import ProbekitError
from probekit.storage import write_atomically
from probekit.training.runs import WEIGHTS_FILE

STATE_FILE = "resume.pt"
CHECKPOINT_SECONDS = 60


def save_state(directory: Path, state: dict[str, Any]) -> None:
    with (
        write_atomically(directory / STATE_FILE) as temporary_path,
        temporary_path.open("wb") as file,
    ):
        torch.save(state, file)


def load_state(directory: Path) -> dict[str, Any] | None:
    path = directory / STATE_FILE
    if not path.exists():
        return None
    try:
        with zipfile.ZipFile(path) as archive:
            if archive.testzip():  # torch does not test its own checksums
                raise zipfile.BadZipFile
        return torch.load(path, map_location="cpu", weights_only=True)
    except (RuntimeError, EOFError, OSError, pickle.UnpicklingError, zipfile.BadZipFile) as error:
        raise ProbekitError(f"{path} is damaged. Delete it to train from the start.") from error


class CheckpointTimer:
    """Reports at most once per `CHECKPOINT_SECONDS` that the state should be saved."""

    def __init__(self) -> None:
        self.last_time = time.monotonic()

    def is_due(self) -> bool:
        now = time.monotonic()
        if is_due := now - self.last_time > CHECKPOINT_SECONDS:
            self.last_time = now
        return is_due


def write_weights(
    directory: Path, tensors: dict[str, torch.Tensor], metadata: dict[str, str]
) -> str:
    """Write a finished run's weights, and return the file's digest."""
    content = safetensors.torch.save(tensors, metadata)
    with write_atomically(directory / WEIGHTS_FILE) as temporary_path:
        temporary_path.write_bytes(content)
    return compute_digest(content)
