"""`probekit intervene`."""

from probekit.cli import options
from probekit.cli.study import PresetName, SeedCount, StudyDirectory
from probekit.cli.terminal import Terminal, make_table, print_result
from probekit.models.metadata import parse_layers


def intervene(
    encoder: options.EncoderSpec = None,
    layers: options.Layers = None,
    tasks: options.TaskCount = None,
    seeds: SeedCount = None,
    preset: PresetName = None,
    out: StudyDirectory = None,
    device: options.Device = "auto",
    as_json: options.Json = False,
) -> None:
    """Measure whether the model's predictions use the causal roles of its inputs.

    Layer by layer, it patches the cells of a target's parents, children, spouses and other
    variables, and erases their roles with LEACE. It is the study `interventions`.

    Example: probekit intervene --encoder mini --preset quick
    """
    selected_layers = None if layers is None else parse_layers(layers)
    with Terminal() as terminal:
        from probekit.analysis.planning import open_study
        from probekit.analysis.results import estimate_group_means, load_results
        from probekit.analysis.runner import run_study
        from probekit.analysis.studies.interventions import make_interventions_table
        from probekit.models.registry import load_encoder

        study = open_study(
            "interventions",
            load_encoder(encoder, device=device),
            preset=preset,
            out=out,
            layers=selected_layers,
            seeds=seeds,
            tasks=tasks,
            reporter=terminal,
        )
        status = run_study(study)
    results, name = load_results(status.folder), study.design.encoder.name
    means = estimate_group_means(
        results.measured("interventions"), ["measure", "condition", "layer"], "value"
    )
    table = make_interventions_table(results)
    print_result(
        as_json,
        {"folder": status.folder, "encoder": name, "report": status.report}
        | {"means": means.astype(object).where(means.notna(), None).to_dict("records")},
        f"Nats added to the loss of {name} on {study.design.tasks} tasks, with 95% intervals",
        make_table(list(table.columns), table.values),
        f"\nThe figure is in {status.report}",
    )
