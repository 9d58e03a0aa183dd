"""AVICI (Lorch et al., 2022). It needs old libraries, so it runs in an interpreter of its own."""

import json
import os
import shutil
import subprocess
from functools import cache
from pathlib import Path

import numpy as np
from numpy.random import Generator

from probekit.data.tables import Bools, Floats
from probekit.errors import ProbekitError

HOME_VARIABLE, CHECKPOINT_VARIABLE = "PROBEKIT_AVICI_HOME", "PROBEKIT_AVICI_CHECKPOINT"
_SERVER = Path(__file__).with_name("avici_server.py")
# avici's own requirements add tensorflow and jupyter, which prediction does not use.
_REQUIREMENTS = (
    "numpy<2 pandas<3 pyarrow==10.0.1 jax==0.4.38 dm-haiku==0.0.13 optax==0.2.4 igraph<1 "
    "scikit-learn matplotlib imageio psutil deepdiff pyyaml tqdm huggingface-hub"
)


def get_environment_directory() -> Path:
    return Path(os.environ.get(HOME_VARIABLE) or Path.home() / ".cache" / "probekit" / "avici")


def get_interpreter() -> Path:
    return get_environment_directory() / ("Scripts/python.exe" if os.name == "nt" else "bin/python")


def create_environment(python: str) -> None:
    """Create the virtual environment. pyarrow 10 needs `python` to be 3.10 or 3.11."""
    if not shutil.which(python):
        raise ProbekitError(f"There is no {python}. Install Python 3.11, or pass it as `python`.")
    install = [str(get_interpreter()), "-m", "pip", "install", "--quiet", "--only-binary=pyarrow"]
    for command in (
        [python, "-m", "venv", str(get_environment_directory())],
        [*install, *_REQUIREMENTS.split()],
        [*install, "--no-deps", "avici==1.0.7"],
    ):
        if (process := subprocess.run(command, capture_output=True, text=True)).returncode:
            cause = (process.stderr.strip().splitlines() or ["no message"])[-1]
            raise ProbekitError(
                f"Could not set up AVICI ({cause}). Check the network, and that `python` "
                "names Python 3.10 or 3.11."
            )


def _read_response(server: subprocess.Popen[str]) -> Floats:
    assert server.stdout is not None
    response = json.loads(server.stdout.readline() or '{"error": "its process ended"}')
    if "error" in response:
        raise ProbekitError(response["error"])
    return np.array(response["graph"])


@cache
def _start_server() -> subprocess.Popen[str]:
    """A process with the model loaded. It ends when this one does."""
    if not get_interpreter().exists():
        raise ProbekitError("AVICI is not set up. Run `probekit setup-avici`.")
    checkpoint = os.environ.get(CHECKPOINT_VARIABLE, "")
    server = subprocess.Popen(
        [get_interpreter(), "-I", _SERVER, get_environment_directory() / "downloads", checkpoint],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        text=True,
    )
    try:
        _read_response(server)
    except ProbekitError as error:
        server.communicate()
        raise ProbekitError(
            f"AVICI could not load {checkpoint or 'scm-v0 from the model hub'} ({error}). "
            f"Set {CHECKPOINT_VARIABLE} to a directory that you trust, with the checkpoint's "
            ".pkl file and kwargs.json."
        ) from error
    return server


def prepare() -> None:
    _start_server()


def fit(values: Floats, intervened: Bools, rng: Generator) -> Floats:
    server = _start_server()
    try:
        request = {"values": values.tolist(), "intervened": intervened.tolist()}
        print(json.dumps(request), file=server.stdin, flush=True)
        return _read_response(server)
    except BaseException:  # after an interrupt, a late response would be read for the next table
        server.kill()
        _start_server.cache_clear()
        raise
