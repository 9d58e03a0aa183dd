"""`probekit simulate`."""

from pathlib import Path
from typing import Annotated, Any

import numpy as np
from typer import Option

from probekit.cli import options
from probekit.cli.terminal import print_result
from probekit.data.random_streams import RandomStream
from probekit.data.tables import check_size
from probekit.errors import ProbekitError
from probekit.priors.graphs import GRAPHS
from probekit.priors.mechanisms import MECHANISMS, NOISES
from probekit.priors.paper import Prior
from probekit.priors.scm import sample_table
from probekit.storage import check_path_absent


def simulate(
    out: Annotated[Path, Option(help="The table's file.")] = Path("table.csv"),
    truth: Annotated[Path | None, Option(help="The edges' file. Default: NAME.edges.csv.")] = None,
    variables: Annotated[int, Option(help="Columns.")] = 10,
    rows: Annotated[int, Option(help="Rows. Half of them are interventional.")] = 600,
    observational: Annotated[bool, Option("--observational", help="No interventions.")] = False,
    graph: Annotated[str | None, Option(help=f"{', '.join(GRAPHS)}. Default: any.")] = None,
    mechanism: Annotated[str | None, Option(help=f"{', '.join(MECHANISMS)}. Default: any.")] = None,
    noise: Annotated[str | None, Option(help=f"{', '.join(NOISES)}. Default: any.")] = None,
    seed: options.Seed = 0,
    as_json: options.Json = False,
) -> None:
    """Write one table from the prior, and its true edges, as CSV.

    Example: probekit simulate --variables 10 --graph erdos_renyi --out table.csv
    """
    from probekit.io.datasets import get_edges_path, write_table

    check_size(rows, variables, "The table")
    requested = options.drop_none(graphs=graph, mechanisms=mechanism, noises=noise)
    prior_options: dict[str, Any] = {kind: [name] for kind, name in requested.items()}
    prior = Prior(**prior_options)
    check_path_absent(out)
    check_path_absent(edges_path := truth or get_edges_path(out))
    if edges_path.resolve() == out.resolve():
        raise ProbekitError("`out` and `truth` name the same file; expected two paths.")
    table = sample_table(
        np.random.default_rng([seed, RandomStream.SIMULATION]),
        variables=variables,
        rows=rows,
        interventional_rows=0 if observational else rows // 2,
        graphs=prior.graphs,
        mechanisms=prior.mechanisms,
        noises=prior.noises,
    )
    write_table(table, out, edges_path)
    edge_count = int(np.sum(np.asarray(table.adjacency)))
    families = {"graph": table.graph, "mechanism": table.mechanism, "noise": table.noise}
    print_result(
        as_json,
        {
            "table": out,
            "truth": edges_path,
            "rows": rows,
            "variables": variables,
            "edges": edge_count,
        }
        | families,
        f"Wrote {rows:,} rows of {variables} variables ({', '.join(families.values())}) to {out}, "
        f"and their {edge_count} edges to {edges_path}.",
    )
