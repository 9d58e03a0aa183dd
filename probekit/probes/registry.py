"""From a probe's name to its class."""

from probekit.data.probe_target import TargetInfo
from probekit.errors import ProbekitError
from probekit.plugins import digest_code, resolve
from probekit.probes.base import Probe
from probekit.probes.evolving import EvolvingProbe
from probekit.probes.linear import LinearProbe
from probekit.probes.no_decoder import NoDecoderProbe
from probekit.probes.options import BUILT_IN_PROBES
from probekit.probes.pooled_linear import PooledLinearProbe
from probekit.probes.relational import RelationalProbe
from probekit.probes.standard import StandardProbe

_CLASSES = (StandardProbe, EvolvingProbe, NoDecoderProbe, LinearProbe, RelationalProbe)
PROBES: dict[str, type[Probe]] = dict(zip(BUILT_IN_PROBES, _CLASSES, strict=True))


def resolve_probe(name: str) -> type[Probe]:
    """Return a built-in or plug-in probe. This may import code, so pass only a user's own input."""
    probe_class = resolve("probe", name, PROBES)
    if not (isinstance(probe_class, type) and issubclass(probe_class, Probe)):
        raise ProbekitError(f"{name} is not a probe. Make it a subclass of probekit.Probe.")
    return probe_class


def select_probe_class(name: str, target: TargetInfo) -> type[Probe]:
    """Return the class that implements the probe `name` for `target`. This may import code."""
    if name == "linear" and not target.is_graph:
        return PooledLinearProbe
    if name in PROBES and (target.level != "pair" or target.output_count > 1):
        raise ProbekitError(
            f"The probe {name} gives one number per pair, but the target has "
            f"{target.output_count} per {target.level}. Use `probe=linear`, or your own probe."
        )
    return resolve_probe(name)


def code_digest(name: str) -> str | None:
    """Return the digest of a plug-in probe's code, or None for a built-in probe."""
    return None if name in PROBES else digest_code(resolve_probe(name))


def check_variables(probe: Probe, variables: int) -> None:
    if probe.max_variables is not None and variables > probe.max_variables:
        raise ProbekitError(
            f"A table has {variables} variables, but this probe has tokens for only "
            f"{probe.max_variables}. Use fewer columns, train with `max_variables={variables}`, "
            "or use the relational or linear probe, which have no limit."
        )
