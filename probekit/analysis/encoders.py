"""The encoders of a study: those that the user gave, their controls, and degraded copies."""

import json
from collections.abc import Sequence
from pathlib import Path

from probekit.analysis.config import PRETRAINED, RANDOM, RAW, UNTRAINED, StudyConfig
from probekit.errors import ProbekitError
from probekit.models.base import Encoder
from probekit.models.hooked_model import HookedModel, load_model
from probekit.models.metadata import V2_BLOCKS
from probekit.models.registry import load_encoder, open_network
from probekit.models.tabpfn.checkpoints import save_network
from probekit.progress import Reporter
from probekit.storage import acquire_lock, write_text
from probekit.training.degrade import EvaluationTasks, accuracy_range, degrade


class StudyEncoders:
    """Loads encoders by the keys of `StudyConfig.get_encoder_key`.

    `encoders/KEY.json` records the digest of an encoder's weights. With it, finished runs are
    found without the checkpoint.
    """

    def __init__(
        self, directory: Path, design: StudyConfig, encoders: Sequence[Encoder], reporter: Reporter
    ) -> None:
        self.directory, self.design, self.reporter = directory, design, reporter
        self.device = encoders[0].device
        by_digest = {encoder.info.weights: encoder for encoder in encoders}
        self._encoders = {
            key: by_digest[info.weights]
            for key, info in design.compared_encoders.items()
            if info.weights in by_digest
        }
        self._models: dict[str, HookedModel] = {}

    def _get_path(self, name: str) -> Path:
        return self.directory / "encoders" / name

    def _get_degraded_path(self, key: str) -> Path:
        return self._get_path(f"{self.design.encoder.slug}-{key}.ckpt")

    def get_spec(self, key: str) -> str:
        """Return the argument of `load_encoder`. Raise `ProbekitError` if it is unavailable."""
        kind, separator, suffix = key.partition("-")
        if kind == RAW:
            return f"raw:{self.design.encoder.get_width(self.design.layer)}"
        if kind == RANDOM:
            return f"{key}:{self.get_spec(PRETRAINED)}"
        if kind == UNTRAINED:
            return f"untrained:{self.get_spec(PRETRAINED + separator + suffix)}"
        if kind == PRETRAINED:
            if key not in self._encoders:
                name = self.design.compared_encoders[key].spec
                raise ProbekitError(f"This study has runs left on {name}. Add it to `encoder`.")
            return self._encoders[key].info.spec
        if kind == "worse":
            return str(self._get_degraded_path(key))
        if not Path(path := self.design.checkpoints[int(suffix)]).is_file():
            raise ProbekitError(f"{path} is missing. Name its directory with `pretraining`.")
        return path

    def load_encoder(self, key: str) -> Encoder:
        if key not in self._encoders:
            self._encoders[key] = load_encoder(self.get_spec(key), device=self.device)
        return self._encoders[key]

    def load_model(self, key: str) -> HookedModel:
        if key not in self._models:
            is_loaded = key in self._encoders
            source = self._encoders[key] if is_loaded else self.get_spec(key)
            self._models[key] = load_model(source, device=self.device)
        return self._models[key]

    def prepare_encoder(self, key: str) -> Encoder:
        """Create the encoder if it is a degraded one, load it, and record its digest."""
        if key in self.design.degraded_weights:
            self._create_degraded_checkpoints(key)
        encoder, path = self.load_encoder(key), self._get_path(f"{key}.json")
        with acquire_lock(self.directory, f"encoder-{key}", timeout=-1):
            if not path.exists():
                write_text(path, json.dumps({"weights": encoder.info.weights}))
        if self.find_digest(key) != encoder.info.weights:
            raise ProbekitError(
                f"{encoder.info.spec} does not have the weights that this study's {key} runs "
                f"used. Restore that checkpoint, or delete {path} to train those runs again."
            )
        return encoder

    def find_digest(self, key: str) -> str | None:
        """Return the digest of an encoder's weights, or None if it has no record and no file."""
        if (path := self._get_path(f"{key}.json")).exists():
            return str(json.loads(path.read_bytes())["weights"])
        if key in self.design.degraded_weights and not self._get_degraded_path(key).exists():
            return None
        try:
            self.get_spec(key)
        except ProbekitError:
            return None
        return self.load_encoder(key).info.weights

    def _create_degraded_checkpoints(self, key: str) -> None:
        with acquire_lock(self.directory, "encoders", timeout=-1):
            if self._get_degraded_path(key).exists():
                return
            network = open_network(self.get_spec(PRETRAINED)).to(self.device)
            chance, accuracy = accuracy_range(network)
            if accuracy <= chance:
                raise ProbekitError(
                    f"{self.design.encoder.name} predicts no better than chance, so it cannot be "
                    "degraded. Choose a trained encoder, or pass `settings=kept=[]`."
                )
            percentages = sorted(self.design.budget.kept, reverse=True)
            levels = [chance + (accuracy - chance) * kept / 100 for kept in percentages]
            paths = map(self._get_degraded_path, self.design.degraded_weights)
            networks = degrade(network, levels, reporter=self.reporter)
            for path, degraded in zip(paths, networks, strict=True):
                if not path.exists():
                    save_network(degraded.network, path)

    def measure_accuracy(self, key: str) -> float | None:
        """Return the accuracy on held-out classification tasks, which is computed once."""
        compared = self.design.compared_encoders
        if (
            key == RAW
            or V2_BLOCKS
            in compared.get(key.replace(UNTRAINED, PRETRAINED), compared[PRETRAINED]).lacks
        ):
            return None
        path = self._get_path(f"{self.find_digest(key)}.json")
        with acquire_lock(self.directory, f"encoder-{key}", timeout=-1):
            if not path.exists():
                network = open_network(self.get_spec(key)).to(self.device)
                write_text(path, json.dumps({"accuracy": EvaluationTasks().accuracy(network)}))
        return float(json.loads(path.read_bytes())["accuracy"])
