"""The peers and the means of the discovery benchmark."""

import multiprocessing
import threading

import numpy as np
import pandas as pd
import pytest

from benchmarks import discovery_suite

VALUES = np.random.default_rng(0).normal(size=(30, 3))


def fit_complete_graph(values):
    return 1 - np.eye(values.shape[1])


def fit_without_returning(values):
    if values.shape == VALUES.shape:
        threading.Event().wait()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_peer_counts_its_fits_and_times_out_without_one():
    peer = discovery_suite.BootstrappedPeer(fit_complete_graph, 3, 600)
    assert np.array_equal(peer(VALUES, None), 1 - np.eye(3)) and peer.fit_count == 3
    with pytest.raises(multiprocessing.TimeoutError):
        discovery_suite.BootstrappedPeer(fit_without_returning, 3, 0.01)(VALUES, None)


def test_pc_finds_a_nonlinear_link_between_discrete_columns():
    pytest.importorskip("causallearn")
    cause = np.tile([0.0, 1, 2], 100)
    assert discovery_suite.fit_pc(np.column_stack([cause, cause == 1]))[0, 1] == 0.5


def test_means_omit_timeouts():
    scores = pd.DataFrame(
        {"method": "pc", "f1": [0.2, 0.6, None], "failure": [None, None, "timeout"]}
    )
    means = discovery_suite.compute_means(scores)
    assert means.loc["pc"].to_dict() == {"f1": pytest.approx(0.4), "completed": 2}
