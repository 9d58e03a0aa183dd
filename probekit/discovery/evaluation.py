"""Score `discover` against true graphs."""

from collections.abc import Sequence
from typing import Any

from probekit.data.tables import Bools, Floats, Table, require_graphs
from probekit.discovery.discover import discover
from probekit.discovery.graphs import DEFAULT_THRESHOLD
from probekit.errors import ProbekitError
from probekit.metrics.scores import score_table
from probekit.progress import SILENT, Reporter


def predict_matrix(values: Floats, intervened: Bools, **options: Any) -> Floats:
    """Return `discover`'s probabilities [columns, columns]. An excluded column has no edges."""
    result = discover(values, intervened, reporter=Reporter(), **options)
    return result.expand_to_columns(result.probabilities.to_numpy())


def score_discovery(
    tables: Sequence[Table], reporter: Reporter = SILENT, **options: Any
) -> list[dict[str, Any]]:
    """Return one row of scores per table, at the default threshold. `options` go to `discover`.

    Raises:
        ProbekitError: A table has no true graph, or `discover` rejects it.
    """
    require_graphs(tables)
    rows = []
    for table in tables:
        try:
            probabilities = predict_matrix(table.values, table.intervened, **options)
        except ProbekitError as error:
            raise ProbekitError(f"Cannot score {table.origin or 'a table'}: {error}") from error
        rows.append({"table": table.origin} | score_table(table, probabilities, DEFAULT_THRESHOLD))
        reporter.advance("Evaluating", len(rows), len(tables))
    return rows
