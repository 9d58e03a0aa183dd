"""Runs in AVICI's interpreter: one line of JSON in for each table, and one out."""

import json
import sys
from pathlib import Path
from typing import Any

import numpy as np

_MODEL = "scm-v0"


def main(downloads: str, checkpoint: str) -> None:
    responses, sys.stdout = sys.stdout, sys.stderr  # avici prints as it loads

    def send_response(**content: Any) -> None:
        print(json.dumps(content), file=responses, flush=True)

    try:
        import avici

        if checkpoint:
            directory = Path(checkpoint).expanduser().resolve()
            if (directory / _MODEL).is_dir():  # a copy of the whole hub repository
                directory /= _MODEL
            # avici 1.0.7 asserts that this file is in the parent directory, unless it is absolute.
            avici.pretrain.CHECKPOINT_KWARGS = str(directory / "kwargs.json")
            model = avici.load_pretrained(checkpoint_dir=directory, expects_counts=False)
        else:
            model = avici.load_pretrained(download=_MODEL, cache_path=downloads)
        send_response(graph=[])
        for line in sys.stdin:
            table = {name: np.array(cells, np.float32) for name, cells in json.loads(line).items()}
            graph = model(table["values"], table["intervened"], shard_if_possible=False)
            send_response(graph=graph.tolist())
    except Exception as error:
        send_response(error=type(error).__name__)


if __name__ == "__main__":
    main(*sys.argv[1:])
