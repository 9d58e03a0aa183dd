"""From a prior's name to the prior."""

from typing import Any

from probekit.errors import ProbekitError
from probekit.plugins import resolve
from probekit.priors.base import BasePrior
from probekit.priors.paper import Prior
from probekit.priors.realistic.prior import RealisticPrior
from probekit.priors.wide.prior import WidePrior

PRIORS: dict[str, type[BasePrior]] = {
    "paper": Prior,
    "wide": WidePrior,
    "realistic": RealisticPrior,
}


def resolve_prior_definition(name: str) -> BasePrior | type[BasePrior]:
    """Return the class or instance `name`. This may import code, so pass only a user's input."""
    prior = resolve("prior", name, PRIORS)
    if isinstance(prior, BasePrior) or (isinstance(prior, type) and issubclass(prior, BasePrior)):
        return prior
    raise ProbekitError(f"{name} is not a prior. Make it a subclass of probekit.BasePrior.")


def resolve_prior(name: str, **settings: Any) -> BasePrior:
    """Return a built-in or plug-in prior. This may import code, so pass only a user's input.

    A class is instantiated with `settings`. An instance keeps its own.
    """
    prior = resolve_prior_definition(name)
    return prior if isinstance(prior, BasePrior) else prior(**settings)
