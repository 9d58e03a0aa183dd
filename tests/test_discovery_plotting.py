"""The picture of a discovered graph."""

from itertools import combinations

import networkx as nx
import numpy as np
import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.colors import to_rgb
from matplotlib.patches import FancyArrowPatch, PathPatch

from probekit.discovery.graph_layout import compute_layout
from probekit.discovery.plotting import draw_graph, group_confounded_pairs
from probekit.priors.realistic.graphs import ORDERED_GRAPHS


def make_edge(effect=0.5, *, margin=0.1, oriented=True):
    bounds = {"effect_low": effect - margin, "effect_high": effect + margin}
    effects = {"effect_size": effect, "standardized_effect": effect}
    return {"link_probability": 1, "oriented": oriented} | bounds | effects


def make_graph(adjacency):
    graph = nx.DiGraph(probe="test", threshold=0.5)
    graph.add_nodes_from(names := [f"variable_{index}" for index in range(len(adjacency))])
    graph.add_edges_from((names[i], names[j], make_edge()) for i, j in np.argwhere(adjacency))
    return graph


def make_confounding(size, probabilities_by_group):
    confounding = np.zeros((size, size))
    for members, probability in probabilities_by_group.items():
        confounding[np.ix_(members, members)] = probability
    return confounding


def get_patches(figure, patch_type):
    return [patch for patch in figure.axes[0].patches if type(patch) is patch_type]


def test_edges_show_sign_strength_and_open_direction():
    graph = make_graph(np.zeros((4, 4)))
    source, *targets = graph
    edges = make_edge(0.9), make_edge(-0.3), make_edge(0.1, margin=1, oriented=False)
    graph.add_edges_from((source, *each) for each in zip(targets, edges, strict=True))
    figure = draw_graph(graph)
    positive, negative, unsigned = curves = get_patches(figure, PathPatch)
    colors = np.array([to_rgb(curve.get_edgecolor()) for curve in curves])
    assert colors[:2].argmax(1).tolist() == [2, 0] and np.ptp(colors[2]) == 0
    assert positive.get_linewidth() > negative.get_linewidth() > unsigned.get_linewidth()
    assert unsigned.get_linestyle() == "--" and len(get_patches(figure, FancyArrowPatch)) == 2


def test_small_graph_shows_a_hidden_cause_as_a_node():
    graph = make_graph(np.eye(4, k=1))
    figure = draw_graph(graph, make_confounding(4, {(0, 2): 0.8, (1, 3): 0.4}))
    assert [text.get_text() for text in figure.axes[0].texts].count("U1: 80%") == 1
    assert [curve.get_linestyle() for curve in get_patches(figure, PathPatch)].count(":") == 2
    assert len(graph) == 4


def test_pairs_are_grouped_by_probability_without_joining_a_chain():
    confounding = make_confounding(12, {(0, 1): 0.6, (1, 2): 0.9, tuple(range(4, 12)): 0.8})
    confounding[[4, 5], [5, 4]] = 0.3
    causes = group_confounded_pairs(list("abcdefghijkl"), confounding, 0.5)
    assert ["".join(cause.variables) for cause in causes] == ["bc", "efghijkl", "ab"]


@pytest.mark.parametrize("family", ["hubs", "erdos_renyi", "bipartite", "empty"])
def test_fifty_variables_have_no_overlapping_text(family):
    graph = make_graph(ORDERED_GRAPHS[family](np.random.default_rng(0), 50))
    figure = draw_graph(graph, make_confounding(50, {tuple(range(0, 50, 5)): 0.9, (0, 7): 0.7}))
    FigureCanvasAgg(figure).draw()
    texts = [text for text in figure.axes[0].texts if text.get_text().startswith(("var", "U"))]
    assert {text.get_text() for text in texts} > set(graph)
    boxes = [text.get_window_extent() for text in texts]
    assert not any(first.overlaps(second) for first, second in combinations(boxes, 2))
    assert figure.get_size_inches().max() < 25
    positions, _ = compute_layout(graph, dict.fromkeys(graph, 1), has_labels=False)
    assert all(positions[cause][1] > positions[effect][1] for cause, effect in graph.edges)
