"""The registry of baselines. A baseline's module is imported on first use."""

import warnings
from dataclasses import dataclass
from functools import partial
from importlib import import_module

from probekit.baselines.base import Bootstrap, Fit, Loader
from probekit.errors import ProbekitError
from probekit.plugins import resolve


@dataclass(frozen=True)
class Baseline:
    """`module.function` is a `Fit`. If the module has a `prepare()`, that runs first.

    Increment `version` when the method's output changes, so that studies do not mix versions.
    `extra` names the optional dependencies that provide the module's imports.
    """

    module: str
    function: str = "fit"
    resampled: bool = True  # one fit gives a graph, and not probabilities
    version: int = 1
    extra: str = "baselines"


BASELINES = {
    "gies": Baseline("gies", version=2),
    "igsp": Baseline("igsp", extra="igsp"),
    "dcdi": Baseline("dcdi"),
    "avici": Baseline("avici", resampled=False),
    "chance": Baseline("trivial", "fit_chance", resampled=False),
    "correlation": Baseline("trivial", "fit_correlation", resampled=False),
    "var-sort": Baseline("sorting", "fit_variance_sorting"),
    "r2-sort": Baseline("sorting", "fit_r2_sorting"),
}


def get_baseline(name: str) -> Baseline:
    """Return the registry entry. Raise `ProbekitError` for an unknown name."""
    if name not in BASELINES:
        raise ProbekitError(f"There is no baseline {name!r}. Use {', '.join(BASELINES)}.")
    return BASELINES[name]


def load_baseline(name: str, resamples: int) -> Fit:
    """Import a baseline. Raise `ProbekitError` if it is unknown or not installed."""
    baseline = get_baseline(name)
    try:
        with warnings.catch_warnings(action="ignore"):  # of their packages' own deprecations
            module = import_module(f"probekit.baselines.{baseline.module}")
    except ModuleNotFoundError as error:
        raise ProbekitError(
            f"{name} needs the package {error.name}. In probekit's checkout, "
            f"run `pip install '.[{baseline.extra}]'`."
        ) from error
    if hasattr(module, "prepare"):
        module.prepare()
    fit = getattr(module, baseline.function)
    return Bootstrap(fit, resamples) if baseline.resampled else fit


def resolve_baseline(method: str | Fit, resamples: int) -> Fit:
    """Return a built-in or plug-in baseline. This may import code, so pass only a user's input."""
    fit = resolve("baseline", method, BASELINES) if isinstance(method, str) else method
    if isinstance(fit, Baseline):
        return load_baseline(str(method), resamples)
    if not callable(fit):
        raise ProbekitError(
            f"The baseline {method} is not a function of (values, intervened, rng)."
        )
    return fit


def create_loader(method: str | Fit, resamples: int) -> Loader:
    """Return a `Loader` of `resolve_baseline`, or raise its error before any worker starts."""
    fit = resolve_baseline(method, resamples)
    is_importable = not str(method).startswith("__main__:")  # a worker has another main module
    return partial(resolve_baseline, method if is_importable else fit, resamples)
