"""Patching of every head and MLP, against a loop of stock passes with plain hooks."""

from dataclasses import replace
from functools import partial

import torch

from benchmarks.measure import measure_best_seconds, measure_seconds, run_in_subprocess
from probekit import PatchingTask, load_model, measure_patching
from probekit.analysis.roles import draw_role_task

SIZES = {"mini": [(150, 5), (600, 20)], "full": [(150, 5)]}  # rows, variables


def list_components(network):
    """Yield a module and the channels of its input for each head, and for each MLP's neurons."""
    for block in network.blocks:
        for attention in (
            block.per_sample_attention_between_features,
            block.per_column_attention_between_cells,
        ):
            for start in range(0, network.emsize, attention.head_dim):
                yield attention.out_projection, slice(start, start + attention.head_dim)
        yield block.mlp[-1], slice(None)


@torch.no_grad()
def patch_with_hooks(network, example):
    """Return the change in the margin for each component, from one stock pass each."""
    components, donor_inputs = list(list_components(network)), {}
    targets = example.task.encode_targets(example.y_test)[:, None]

    def compute_margin(task, modules, hook):
        handles = [module.register_forward_pre_hook(hook) for module in modules]
        logits = network(task.features, task.labels)[:, 0, : len(task.classes)]
        for handle in handles:
            handle.remove()
        return (logits.gather(1, targets) - logits).sum(1).mean().item() / (logits.shape[1] - 1)

    def record_input(module, inputs):
        donor_inputs[module] = inputs[0].clone()

    def patch_input(channels, module, inputs):
        inputs[0][..., channels] = donor_inputs[module][..., channels]

    compute_margin(example.donor, {module for module, _ in components}, record_input)
    baseline = compute_margin(example.task, [], None)
    return [
        compute_margin(example.task, [module], partial(patch_input, channels)) - baseline
        for module, channels in components
    ]


def make_example(model, row_count, variable_count, donor_rows):
    """The donor permutes the `test` rows, or `all` rows."""
    role_task = draw_role_task(model, "test", 0, rows=row_count, variables=variable_count)
    task = role_task.task
    start = len(task.labels) if donor_rows == "test" else 0
    features = torch.cat([task.features[:start], task.features[start:].roll(1, 0)])
    return PatchingTask(task, role_task.test_labels, replace(task, features=features))


def measure_patching_seconds(path, size, donor_rows):
    model = load_model(path, device="cpu")
    example = make_example(model, *size, donor_rows)
    patch = partial(measure_patching, model, example)
    estimates = ["attribution", "sampled"] if donor_rows == "test" else ["attribution"]
    return {
        name: measure_best_seconds(partial(patch, method=name), budget=0) for name in estimates
    } | {
        "exact": measure_seconds(patch),
        "stock loop": measure_seconds(partial(patch_with_hooks, model.network, example)),
    }


def benchmark_patching(models, directory):
    """Seconds to patch each head and MLP on one task, of which a third are test rows."""
    for name, path in models.items():
        for size in SIZES[name]:
            for donor_rows in "test", "all":
                times, _ = run_in_subprocess(measure_patching_seconds, path, size, donor_rows)
                row = {"model": name, "task": "{} × {}".format(*size), "donor's rows": donor_rows}
                yield row | {method: round(seconds, 2) for method, seconds in times.items()}
