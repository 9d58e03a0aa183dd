"""Run CPU benchmarks: python -m benchmarks [STAGE ...] [--baseline DIRECTORY]."""

import argparse
import tempfile
from pathlib import Path

import pandas as pd
import torch

from benchmarks import capture, comparison, discovery, overhead, patching, tools, training, usage
from benchmarks.reference import write_random_checkpoint
from probekit.models.registry import MINI

# Each takes the checkpoints by name and a baseline checkout or None, and yields rows.
COMPARISON_STAGES = {
    "step": comparison.compare_cached_step,
    "convergence": comparison.compare_convergence,
    "pretraining": comparison.compare_pretraining,
    "operations": comparison.compare_operations,
}
# The other stages take a temporary directory in place of the baseline.
STAGES = COMPARISON_STAGES | {
    "capture": capture.benchmark_capture,
    "cache": capture.benchmark_cache,
    "sweep": training.benchmark_sweep,
    "patching": patching.benchmark_patching,
    "overhead": overhead.benchmark_overhead,
    "tools": tools.benchmark_tools,
    "prior": training.benchmark_prior,
    "probe_command": training.benchmark_probe_command,
    "startup": capture.benchmark_startup,
    "race": discovery.race,
    "discover": discovery.discover,
    "usage": usage.usage,
    "targets": usage.targets,
    "emergence": usage.emergence,
    "architectures": usage.architectures,
    "usage_commands": usage.usage_commands,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "stages", nargs="*", choices=STAGES, metavar="STAGE", help="%(choices)s. Default: all."
    )
    parser.add_argument(
        "--baseline",
        type=lambda name: Path(name).resolve(),
        metavar="DIRECTORY",
        help=f"Another checkout, on which to repeat {', '.join(COMPARISON_STAGES)}.",
    )
    arguments = parser.parse_args()
    if arguments.baseline and not (arguments.baseline / "probekit").is_dir():
        parser.error(f"--baseline {arguments.baseline} has no probekit directory.")
    capability = torch.backends.cpu.get_cpu_capability()
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads, {capability}")
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        models = {"full": write_random_checkpoint(directory / "full.ckpt"), "mini": MINI}
        for name in arguments.stages or STAGES:
            print(f"\n{name}: {STAGES[name].__doc__}", flush=True)
            argument = arguments.baseline if name in COMPARISON_STAGES else directory
            print(pd.DataFrame(STAGES[name](models, argument)).to_string(index=False, na_rep=""))


if __name__ == "__main__":
    main()
