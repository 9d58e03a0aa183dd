"""Benchmarks of streamed probe training."""

from benchmarks.measure import measure_best_seconds, measure_seconds, run_command, run_in_subprocess
from benchmarks.workloads import measure_step_seconds, run_training
from probekit import Prior, Stream, load_encoder, make_job
from probekit.training.presets import get_preset

SWEEP_LAYERS = range(13)
SHORT_RUN_STEP_COUNT = 40


def measure_streamed_step_seconds(path, probe, layers):
    jobs = [make_job(probe, layer, reuse=1) for layer in layers]
    return measure_step_seconds(Stream(load_encoder(path, device="cpu")), jobs, warmup_count=2)


def benchmark_sweep(models, directory):
    """Milliseconds per step of one run on 13 streamed layers, against 13 separate runs."""
    for name, probe in ("full", "linear"), ("mini", "linear"), ("mini", "standard"):
        arguments = measure_streamed_step_seconds, models[name], probe
        sweep_seconds, peak_memory = run_in_subprocess(*arguments, SWEEP_LAYERS)
        # A step's cost is linear in the layer, so the middle layer gives the mean of all layers.
        middle_seconds, _ = run_in_subprocess(*arguments, [SWEEP_LAYERS[len(SWEEP_LAYERS) // 2]])
        separate_seconds = len(SWEEP_LAYERS) * middle_seconds
        yield {
            "model": name,
            "probe": probe,
            "separate runs": round(1e3 * separate_seconds),
            "sweep": round(1e3 * sweep_seconds),
            "ratio": round(separate_seconds / sweep_seconds, 1),
            "peak GB": round(peak_memory, 1),
        }


def measure_table_seconds(prior, table_count=100):
    def sample_tables():
        return [prior.table("train", index) for index in range(table_count)]

    return measure_best_seconds(sample_tables, budget=1) / table_count


def benchmark_prior(models, directory):
    """Tables of 200 × 20 per second on one core, and the prior's fraction of a streamed step."""
    row = {}
    for mechanism in "linear", "rff":
        prior = Prior(train_variables=[20], mechanisms=[mechanism])
        row[mechanism] = round(1 / measure_table_seconds(prior))
    table_seconds = measure_table_seconds(Prior())
    for probe in "standard", "linear":
        step_seconds, _ = run_in_subprocess(
            measure_streamed_step_seconds, models["mini"], probe, [6]
        )
        batch_seconds = make_job(probe).recipe.batch_size * table_seconds
        row[f"fraction, {probe}"] = f"{batch_seconds / step_seconds:.0%}"
    yield row


def measure_short_run_seconds(path, step_count):
    job, preset = make_job("standard", 4, preset="quick", steps=step_count), get_preset("quick")

    def run():
        encoder = load_encoder(path, device="cpu")
        run_training(Stream(encoder, val=preset.val, test=preset.test), [job])

    return measure_seconds(run)


def benchmark_probe_command(models, directory):
    """Seconds for a short streamed run of `standard` on layer 4 of mini."""
    path, step_count = models["mini"], SHORT_RUN_STEP_COUNT
    options = ["--preset=quick", f"--steps={step_count}", "--layer=4", "--stream", "--device=cpu"]
    options += ["--encoder", path, "--out", directory / "run"]
    yield {
        "API": round(run_in_subprocess(measure_short_run_seconds, path, step_count)[0], 1),
        "command": round(measure_seconds(lambda: run_command("probe", *options)), 1),
    }
