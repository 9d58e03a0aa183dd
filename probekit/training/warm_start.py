"""Start a job from the weights of a finished run."""

from pathlib import Path
from typing import Any

from probekit.activations.manifest import Provenance
from probekit.config import compute_digest, diff_configs
from probekit.errors import ProbekitError
from probekit.training.runs import ProbeJob, read_finished, read_weights


def _describe_probe(job: ProbeJob) -> dict[str, Any]:
    return job.model_dump(exclude={"recipe", "initial_weights"})


def attach_initial_run(job: ProbeJob, directory: Path) -> ProbeJob:
    """Return `job` with the digest of the weights in `directory`, from which it will start.

    Raises:
        ProbekitError: If the run is unfinished, damaged or of another probe, or if the target is
            not a graph.
    """
    run, result = read_finished(directory)
    if not job.target_info.is_graph:
        raise ProbekitError(f"`initial_run` needs a graph as `target`, and not {job.target}.")
    if differences := diff_configs(_describe_probe(run.job), _describe_probe(job)):
        raise ProbekitError(f"`initial_run` is another probe: its {'; '.join(differences)}.")
    digest = compute_digest(read_weights(directory, result.weights_digest))
    job = job.model_copy(update={"initial_weights": digest})
    job._initial_run = directory.absolute()
    return job


def read_initial_weights(job: ProbeJob, provenance: Provenance) -> bytes:
    """Return the safetensors content from which `job` starts, on activations of `provenance`.

    Raises:
        ProbekitError: If those weights have changed, or were trained on another encoder.
    """
    if (directory := job._initial_run) is None:
        raise ProbekitError("A stored job has no path of its `initial_run`. Pass it to `make_job`.")
    stored = read_finished(directory)[0].provenance.encoder
    if stored.weights != provenance.encoder.weights:
        raise ProbekitError(
            f"`initial_run` was trained on {stored.name}, and {provenance.encoder.name} has other "
            "weights. Pass the same `encoder`."
        )
    return read_weights(directory, job.initial_weights)
