"""The standard probe, with decoder layer i reading encoder layer i."""

from probekit.errors import ProbekitError
from probekit.probes.base import ProbeSetup
from probekit.probes.standard import StandardProbe


class EvolvingProbe(StandardProbe):
    """Its depth is its layer, so compare it with `standard --depth layer`."""

    is_pure = True

    @staticmethod
    def list_input_layers(setup: ProbeSetup) -> list[int]:
        if setup.layer == 0:
            raise ProbekitError("evolving reads layers 1 to `layer`. Choose `layer` 1 or more.")
        return list(range(1, setup.layer + 1))
