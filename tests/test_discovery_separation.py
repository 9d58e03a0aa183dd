import numpy as np
import pytest

from probekit.discovery.dependence import measure_dependence
from probekit.discovery.graphs import find_links
from probekit.discovery.sample import Sample
from probekit.discovery.separation import resolve_separations


def resolve_links(columns, link_probability):
    values, count = np.column_stack(columns), len(columns)
    sample = Sample(values, np.zeros(values.shape, bool), np.zeros(count, bool), np.arange(count))
    probabilities = link_probability / 2 * (1 - np.eye(count))
    links = find_links(resolve_separations(probabilities, sample, measure_dependence(sample)))
    return {f"{i}{j}" for i, j in np.argwhere(np.triu(links))}


@pytest.fixture
def noise():
    return np.random.default_rng(0).normal(size=(3, 600))


def test_uncertain_link_of_independent_causes_is_rejected(noise):
    a, b, c = noise
    assert resolve_links([a, b, a + b + c], 0.7) == {"02", "12"}
    assert resolve_links([a, b, a + b + c], 0.99) == {"01", "02", "12"}


def test_link_across_a_mediator_is_rejected_unless_it_has_an_effect(noise):
    a, b, c = noise
    assert resolve_links([a, a + b, a + b + c], 0.7) == {"01", "12"}
    assert resolve_links([a, a + b, 1.5 * a + b + c], 0.7) == {"01", "02", "12"}


def test_near_copy_separates_nothing(noise):
    a, b, c = noise
    assert resolve_links([a, a + 0.02 * b, a + c], 0.7) == {"01", "02", "12"}


def test_nonlinear_effect_is_not_separated(noise):
    a, b, c = noise
    assert "02" in resolve_links([a, a + b, a + b + c + 0.7 * a**2], 0.7)
