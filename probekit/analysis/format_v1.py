"""Upgrade a study.json of format 1, which stored neither its grid nor its training settings.

Every value here is frozen: stored runs are found by the settings that it produces.
"""

from collections.abc import Iterator
from typing import Any

_OPTIONS = {"tokens": 30, "max_variables": 20, "depth": 4, "attention": "self"}
_RECIPE = {
    "batch_size": 8,
    "optimiser": "muon",
    "learning_rate": 3e-3,
    "schedule": "trapezoid",
    "weight_decay": 0.01,
    "reuse": 1,
    "row_share": 1.0,
    "shuffle_variables": True,
    "balance_edges": False,
    "weigh_by_size": False,
    "acyclicity": 1.0,
    "validations": 10,
    "patience": 4,
    "seed": 0,
}
_PRESETS: dict[str, dict[str, Any]] = {
    "quick": {"steps": 200, "reuse": 4, "row_share": 0.5, "validations": 4},
    "cpu": {"steps": 2000, "reuse": 4, "row_share": 0.75},
    "gpu": {"steps": 10_000, "batch_size": 32, "validations": 20, "patience": 8},
    "paper": {
        "steps": 100_000,
        "batch_size": 32,
        "optimiser": "adamw",
        "learning_rate": 5e-4,
        "schedule": "cosine",
        "shuffle_variables": False,
        "balance_edges": True,
        "validations": 100,
        "patience": None,
        "attention": "cross",
    },
    "discover": {
        "steps": 6500,
        "batch_size": 4,
        "learning_rate": 2e-3,
        "weight_decay": 0.03,
        "shuffle_variables": False,
        "weigh_by_size": True,
        "acyclicity": 0,
        "validations": 3,
    },
}
_BASELINES = ("gies", "igsp", "dcdi", "avici", "chance", "correlation", "var-sort", "r2-sort")
_STUDY_COUNT = 8  # that `all` covered, apart from emergence


def _resolve_training(budget: dict[str, Any]) -> dict[str, Any]:
    settings = _OPTIONS | _RECIPE | _PRESETS[budget["preset"]] | budget["settings"]
    options = {key: settings.pop(key) for key in _OPTIONS} | {"depth": 4}
    linear_recipe = settings | {"learning_rate": budget["linear_learning_rate"]}
    return {
        "standard": {"options": options, "recipe": settings},
        "linear": {"options": options, "recipe": linear_recipe},
    }


def _list_runs(study: str, content: dict[str, Any]) -> Iterator[dict[str, Any]]:
    layers, comparison_layer = content["layers"], content["layer"]
    main_probes, all_weights = ("standard", "linear"), ("pretrained", "random", "raw")

    def make_run(probe: str, layer: int, **fields: Any) -> dict[str, Any]:
        defaults = {"weights": "pretrained", "label": "constant", "depth": 4, "target": "edges"}
        return {"probe": probe, "layer": layer} | defaults | fields

    def make_comparison(probe: str, **fields: Any) -> dict[str, Any]:
        depth = comparison_layer if probe in ("standard", "evolving") else 4
        return make_run(probe, comparison_layer, depth=depth, **fields)

    match study:
        case "layers":
            for layer in layers:
                yield make_run("standard", layer, depth=layer or 4)
                for label in "constant", "random", "variable":
                    yield make_run("linear", layer, label=label)
                for probe in main_probes:
                    yield make_run(probe, layer)
                    if probe == "linear" or layer % 4 == 0:
                        yield make_run(probe, layer, weights="random")
                    yield make_run(probe, comparison_layer, weights="raw")
        case "encoders":
            degraded = [f"worse-{kept}" for kept in sorted(content["budget"]["kept"], reverse=True)]
            for probe in main_probes:
                yield from (make_comparison(probe, weights=w) for w in (*all_weights, *degraded))
                yield make_comparison(probe) | {"layer": 0}
        case "decoders":
            for probe in "standard", "evolving", "no-decoder", "linear", "relational":
                for weights in all_weights[: 2 if probe == "no-decoder" else 3]:
                    yield make_comparison(probe, weights=weights)
            yield from (make_comparison(probe, target="shuffled") for probe in main_probes)
        case "baselines":
            yield from map(make_comparison, main_probes)
        case "lens":
            for layer in layers:
                yield from (make_run("linear", layer), make_run("linear", layer, label="variable"))
        case "targets":
            for target in "edges", "skeleton", "ancestors", "blanket":
                yield from (make_run("linear", n, target=target) for n in layers if n % 2 == 0)
                yield from (
                    make_comparison("linear", weights=w, target=target) for w in all_weights
                )
        case "emergence":
            for step in content["checkpoints"]:
                yield make_comparison("linear", weights=f"step-{step}")


def upgrade_study(content: dict[str, Any]) -> dict[str, Any]:
    """Return the content of a format 1 study.json in format 2, with the same runs."""
    studies = content["studies"]
    return content | {
        "format_version": 2,
        "training": _resolve_training(content["budget"]),
        "grid": {
            study: list({tuple(run.values()): run for run in _list_runs(study, content)}.values())
            for study in studies
        },
        "baselines": _BASELINES if "baselines" in studies else (),
        "controls": ("random", "raw"),
        "redraws_random_weights": False,
        "includes_all": len(set(studies) - {"emergence"}) == _STUDY_COUNT,
    }
