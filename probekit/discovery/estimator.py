"""`discover` as a scikit-learn estimator."""

from collections.abc import Hashable, Mapping
from pathlib import Path
from typing import Any, ClassVar, Self

import networkx as nx
import pandas as pd
from scipy.sparse import issparse
from sklearn.base import BaseEstimator
from sklearn.utils import Tags, check_array

from probekit.discovery.column_types import TypeDeclaration
from probekit.discovery.discover import discover
from probekit.discovery.knowledge import Edges, Tiers
from probekit.discovery.sample import MIN_ROWS


class CausalDiscovery(BaseEstimator):
    """Estimate a causal graph. The parameters are those of `discover`.

    Both matrices have a row and a column for each column of `X`, in order, and [i, j] means i → j.
    A column that is not a variable has zeros, and a one-hot column has its variable's entries.

    Attributes:
        probabilities_: A DataFrame of edge probabilities.
        adjacency_matrix_: The graph as 0/1 entries. An unoriented link has both directions.
        graph_: The networkx graph of the variables.
        result_: The complete result of `discover`.
        n_features_in_: The number of columns of `X`.
        feature_names_in_: Their names, if all are strings.
        EXPECTED_FAILED_CHECKS: The `expected_failed_checks` of scikit-learn's `check_estimator`.
    """

    EXPECTED_FAILED_CHECKS: ClassVar[dict[str, str]] = {
        "check_n_features_in_after_fitting": f"It fits 15 rows, and the minimum is {MIN_ROWS}."
    }

    def __init__(
        self,
        *,
        threshold: float | None = None,
        intervention_column: Hashable | None = None,
        group_column: Hashable | None = None,
        time_column: Hashable | None = None,
        column_types: Mapping[Hashable, TypeDeclaration] | None = None,
        forbidden: Edges | None = None,
        required: Edges | None = None,
        tiers: Tiers | None = None,
        resamples: int = 0,
        run: str | Path | None = None,
        device: str = "auto",
    ) -> None:
        self.threshold = threshold
        self.intervention_column = intervention_column
        self.group_column = group_column
        self.time_column = time_column
        self.column_types = column_types
        self.forbidden = forbidden
        self.required = required
        self.tiers = tiers
        self.resamples = resamples
        self.run = run
        self.device = device

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = True
        return tags

    def fit(self, X: Any, y: None = None, *, intervened: Any = None) -> Self:
        """Estimate the graph of `X` [rows, columns], with the flags `intervened`. `y` is ignored.

        Raises:
            ValueError: `X` is not a table that `discover` accepts.
        """
        if hasattr(X, "to_pandas"):
            X = X.to_pandas()
        if issparse(X) or not isinstance(X, pd.DataFrame | str | Path | Mapping):
            minimums = {"ensure_min_samples": 2, "ensure_min_features": 2}
            X = pd.DataFrame(check_array(X, dtype=None, ensure_all_finite=False, **minimums))
        self.result_ = result = discover(X, intervened, **self.get_params())
        self.graph_ = result.graph()
        columns = pd.Index(result.columns, tupleize_cols=False)
        is_edge = nx.to_numpy_array(self.graph_, dtype=bool, weight=None)
        is_unoriented = is_edge & ~nx.to_numpy_array(self.graph_, dtype=bool, weight="oriented")
        self.adjacency_matrix_ = result.expand_to_columns((is_edge | is_unoriented.T).astype(int))
        self.probabilities_ = pd.DataFrame(
            result.expand_to_columns(result.probabilities.to_numpy()),
            columns.rename("cause"),
            columns.rename("effect"),
        )
        self.n_features_in_ = len(columns)
        if all(isinstance(name, str) for name in columns):
            self.feature_names_in_ = columns.to_numpy(object)
        elif hasattr(self, "feature_names_in_"):
            del self.feature_names_in_
        return self
