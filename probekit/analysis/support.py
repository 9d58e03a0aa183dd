"""Which studies, probes and layers an encoder supports."""

from collections.abc import Iterable, Iterator, Sequence

from probekit.analysis.config import StudyConfig
from probekit.analysis.definition import get_definition
from probekit.models.metadata import V2_BLOCKS, EncoderInfo, format_layers


def find_unsupported_studies(
    names: Iterable[str], infos: Sequence[EncoderInfo], layer: int
) -> dict[str, str]:
    """Return the reason for each study that cannot run, with `layer` as the comparison layer."""
    reasons = {}
    for name in names:
        definition = get_definition(name)
        for info in infos if definition.compares_encoders else infos[:1]:
            if lacking := [each for each in definition.requires if each in info.lacks]:
                reasons[name] = f"{info.name} has no {lacking[0]}"
            elif definition.list_runs and layer in info.row_layers:
                reasons[name] = f"layer {layer} of {info.name} has no token for each variable"
    return reasons


def find_probe_limitation(design: StudyConfig, probe: str) -> str | None:
    """Return why `probe` cannot read the study's encoder, if it cannot."""
    info = design.encoder
    if probe == "no-decoder" and V2_BLOCKS in info.lacks:
        return f"{info.name} has no {V2_BLOCKS}"
    lower_layers = range(design.layer + 1)
    if (
        probe == "evolving"
        and len({(info.get_width(n), n in info.row_layers) for n in lower_layers}) > 1
    ):
        return f"layers 0-{design.layer} of {info.name} differ in shape"
    return None


def list_omissions(design: StudyConfig) -> Iterator[tuple[str, str]]:
    """Yield each part of the design's studies that its encoder lacks, with the reason."""
    info, definitions = design.encoder, [get_definition(name) for name in design.studies]
    for probe in dict.fromkeys(
        probe for each in definitions if each.list_runs for probe in each.probes
    ):
        if reason := find_probe_limitation(design, probe):
            yield f"the probe {probe}", reason
    if V2_BLOCKS in info.lacks and any(each.measures_accuracy for each in definitions):
        yield "worse weights and accuracies", f"{info.name} has no {V2_BLOCKS}"
    if info.row_layers and any(each.list_runs and each.sweeps_layers for each in definitions):
        yield (
            f"graph probes on layers {format_layers(info.row_layers)}",
            "they have one token per row",
        )
