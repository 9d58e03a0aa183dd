"""Open the cache or stream that a command's options describe."""

import os
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from rich.prompt import IntPrompt
from typer import Option

from probekit.activations.keys import describe_keys
from probekit.activations.manifest import Manifest, find_caches
from probekit.cli import options
from probekit.cli.terminal import console
from probekit.errors import ProbekitError
from probekit.models.metadata import ENCODER_VARIABLE, Label, matches_spec
from probekit.priors.registry import resolve_prior
from probekit.training.presets import Preset

if TYPE_CHECKING:
    from probekit.activations.source import Source


@dataclass(frozen=True)
class SourceOptions:
    """The options that select the activations of `probe` and `sae`, and how they are computed."""

    cache: Annotated[Path | None, Option(help="Default: the one in activations/.")] = None
    cache_only: Annotated[bool, Option("--cache-only", help="Use no streamed tables.")] = False
    stream: Annotated[bool, Option("--stream", help="Use only streamed tables.")] = False
    encoder: options.EncoderSpec = None
    prior: options.PriorSpec = None
    train_rows: Annotated[
        int | None,
        Option(help="The rows of a training table, with --stream and the paper's prior."),
    ] = None
    edit: options.Edits = None
    label: Annotated[Label | None, Option(help="Default: the cache's, or constant.")] = None
    precision: options.PrecisionChoice = "auto"
    device: options.Device = "auto"
    workers: options.Workers = None

    @property
    def edits(self) -> tuple[str, ...]:
        return tuple(self.edit or ())

    def select_cache(self, preset: Preset) -> Path | None:
        """Return the cache's directory, or None for a stream. This may prompt the user."""
        if self.stream and (self.cache or self.cache_only):
            raise ProbekitError("--stream uses no cache. Leave out --cache and --cache-only.")
        is_paper_stream = self.stream and (self.prior or preset.prior) == "paper"
        if self.train_rows is not None and not is_paper_stream:
            raise ProbekitError("`train_rows` needs --stream and the paper's prior.")
        if self.cache or self.stream or (preset.streams and not self.cache_only):
            return self.cache
        return _choose_cache(
            self.encoder or os.environ.get(ENCODER_VARIABLE), self.label, self.edits, self.prior
        )

    def open(self, cache: Path | None, preset: Preset, seed: int, batch_size: int) -> Source:
        from probekit.activations.cache import open_cache
        from probekit.activations.stream import Stream
        from probekit.models.registry import load_encoder, reload_encoder

        if cache is None:
            settings = options.drop_none(seed=seed, block=batch_size, train_rows=self.train_rows)
            return Stream(
                load_encoder(self.encoder, precision=self.precision, device=self.device),
                resolve_prior(self.prior or preset.prior, **settings),
                label=self.label or "constant",
                storage=preset.storage,
                val=preset.val,
                test=preset.test,
                edits=self.edits,
            )
        stored = Manifest.read(cache).provenance
        for name, requested in ("label", self.label), ("edits", self.edits):
            if requested and requested != getattr(stored, name):
                raise ProbekitError(
                    f"The cache {cache} has {name} {getattr(stored, name) or None}, "
                    f"not {requested}. Leave out that option, or use --stream or another --cache."
                )
        prior = resolve_prior(self.prior, seed=stored.prior_seed) if self.prior else None
        if prior and not stored.matches_prior(prior):
            raise ProbekitError(
                f"The cache {cache} is from another prior than the current {self.prior}: "
                f"{stored.describe_tables()}. Use --stream, or build a new cache."
            )
        is_streamed, encoder = not (self.cache_only or stored.data), None
        if self.encoder:
            encoder = load_encoder(self.encoder, precision=self.precision, device=self.device)
        elif is_streamed:  # a stored name must not cause an import
            encoder = reload_encoder(stored.encoder, precision=self.precision, device=self.device)
        source = open_cache(cache, encoder=encoder)
        return Stream.after(source, prior) if is_streamed else source


def _choose_cache(
    spec: str | None, label: str | None, edits: tuple[str, ...], prior: str | None
) -> Path:
    manifests = find_caches()
    names = {
        directory: f"{directory} ({m.provenance.describe_encoder()}, {describe_keys(m.keys)})"
        for directory, m in manifests.items()
    }
    matching = [
        directory
        for directory, manifest in manifests.items()
        if (not spec or matches_spec(manifest.provenance.encoder, spec))
        and label in (None, manifest.provenance.label)
        and manifest.provenance.edits == edits
    ]
    if not matching:
        description = (f" from {spec}" if spec else "") + (f" with label {label}" if label else "")
        description += f" with {', '.join(edits)}" if edits else ""
        others = f", only {', '.join(names.values())}" if manifests else ""
        raise ProbekitError(
            f"There is no cache{description} in activations/{others}. "
            "Make one with `probekit cache`, name one with --cache, or use --stream."
        )
    if prior:  # if none is from it, opening one explains the difference
        stored = {directory: manifests[directory].provenance for directory in matching}
        matching = [
            directory
            for directory, provenance in stored.items()
            if provenance.matches_prior(resolve_prior(prior, seed=provenance.prior_seed))
        ] or matching[:1]
    if len(matching) == 1:
        return matching[0]
    menu = "\n".join(
        f"  {number}. {names[directory]}" for number, directory in enumerate(matching, 1)
    )
    if not sys.stdin.isatty():
        raise ProbekitError(f"There are several caches. Choose one with --cache:\n{menu}")
    terminal = console(stderr=True)
    terminal.print(menu)
    choices = [str(number + 1) for number in range(len(matching))]
    return matching[IntPrompt.ask("Which cache", choices=choices, console=terminal) - 1]
