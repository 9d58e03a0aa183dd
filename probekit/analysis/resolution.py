"""Resolve the budget, prior, target and baselines of a request against the stored ones."""

from collections.abc import Mapping, Sequence
from typing import Any

from probekit.analysis.config import StudyConfig, StudyTarget
from probekit.analysis.presets import BUDGETS, StudyPreset, UserPriorInfo
from probekit.baselines.registry import BASELINES, resolve_baseline
from probekit.data.probe_target import Target
from probekit.errors import ProbekitError, check_type
from probekit.plugins import digest_code
from probekit.priors.base import BasePrior
from probekit.priors.registry import PRIORS, resolve_prior_definition
from probekit.training.presets import make_job

_DEFAULT_PRESET = "cpu"


def get_study_preset(preset: str | StudyPreset | None) -> StudyPreset:
    """Return the preset of this name, by default `cpu`. Raise `ProbekitError` if there is none."""
    if isinstance(preset, StudyPreset):
        return preset
    if (name := preset or _DEFAULT_PRESET) not in BUDGETS:
        raise ProbekitError(f"There is no preset {name!r}. Use {', '.join(BUDGETS)}.")
    return BUDGETS[name]


def resolve_budget(
    stored: StudyConfig | None,
    preset: str | StudyPreset | None,
    prior: str | BasePrior | None,
    settings: Mapping[str, Any],
) -> tuple[StudyPreset, BasePrior | None]:
    """Return the budget, and the user's prior if the budget describes one.

    A preset's name stands for the stored values, whatever this release gives that name.
    """
    budget = get_study_preset(preset)
    if stored and not isinstance(preset, StudyPreset):
        budget = (
            stored.budget if preset is None or budget.preset == stored.budget.preset else budget
        )
    prior, user_prior = _resolve_prior(prior, budget.prior), None
    if type(prior) not in PRIORS.values():
        prior_keys = [key for key in settings if key.startswith("prior.")]
        if changes := {key.removeprefix("prior."): settings[key] for key in prior_keys}:
            prior = type(prior)(**dict(prior) | changes)
        settings = {key: value for key, value in settings.items() if key not in prior_keys}
        user_prior = prior
    description = UserPriorInfo.from_prior(user_prior) if user_prior else prior
    budget = budget.model_copy(update={"prior": description}).apply_settings(settings)
    return budget, user_prior


def _resolve_prior(prior: str | BasePrior | None, current: BasePrior | UserPriorInfo) -> BasePrior:
    """Return the requested prior. The name of the class of `current` stands for its settings."""
    if isinstance(prior, str):
        definition = resolve_prior_definition(prior)
        if isinstance(definition, BasePrior):
            return definition
        if isinstance(current, UserPriorInfo):
            is_same = current.code == digest_code(definition)
            return definition.model_validate(current.settings if is_same else {})
        return current if type(current) is definition else definition()
    if prior is not None:
        check_type("prior", prior, BasePrior, "Prior")
        return prior
    if isinstance(current, UserPriorInfo):
        raise ProbekitError(
            f"This study uses the prior {current.name}, and a stored file never imports code. "
            "If you trust its module, name it again as `prior`."
        )
    return current


def describe_target(target: str | Target | None, stored: StudyConfig | None) -> StudyTarget | None:
    """Return the requested target, or else the stored one. None stands for the graph."""
    if target is None:
        if stored and stored.target and stored.target.info.code:
            raise ProbekitError(
                f"This study uses the target {stored.target.name}, and a stored file never "
                "imports code. If you trust its module, name it again as `target`."
            )
        return stored.target if stored else None
    job = make_job().replace_target(target)
    if not job.target_info.is_graph:
        return StudyTarget(name=job.target, info=job.target_info)
    if job.target != "edges":
        raise ProbekitError(f"`target` {job.target} is a graph target. Run the study targets.")
    return None


def describe_baselines(names: Sequence[str], stored_codes: Mapping[str, str]) -> dict[str, str]:
    """Import the plug-ins among the user's `names`, and return `stored_codes` with their digests.

    Raises:
        ProbekitError: A name is unknown, or its code differs from the stored one.
    """
    codes = dict(stored_codes)
    for name in (name for name in names if name not in BASELINES):
        code = digest_code(resolve_baseline(name, 1))
        if codes.setdefault(name, code) != code:
            raise ProbekitError(
                f"The code of the baseline {name} differs from the one in this study. "
                "Rename the function, or choose another `out`."
            )
    return codes
