"""The known quantities of each cell, against which features are scored."""

import numpy as np

from probekit.data.preprocessing import standardize
from probekit.data.tables import Floats, Table
from probekit.priors.targets import TARGETS

_FAMILY_TARGETS = ("noise", "mechanism", "graph_family")
_VARIABLE_TARGETS = ("depth", "in_degree", "is_root")
QUANTITIES = (
    "value",
    "abs_value",
    "intervened",
    "row_intervened",
    "parent_intervened",
    "residual",
    "abs_residual",
    *_VARIABLE_TARGETS,
    *(f"{name}={family}" for name in _FAMILY_TARGETS for family in TARGETS[name].info.classes),
)


def compute_quantities(table: Table) -> Floats:
    """Return [rows, variables, quantities] in the order of `QUANTITIES`, with NaN if unknown."""
    z_scores, flags = np.arcsinh(standardize(table.values)), table.intervened
    known = {"value": z_scores, "abs_value": abs(z_scores), "intervened": flags}
    known["row_intervened"] = flags.any(1, keepdims=True)
    if table.adjacency is not None:
        known["parent_intervened"] = flags @ table.adjacency
        known |= {name: TARGETS[name].evaluate(table) for name in _VARIABLE_TARGETS}
    if "residuals" in table.ground_truth:
        residuals = TARGETS["residual"].evaluate(table)
        known |= {"residual": residuals, "abs_residual": abs(residuals)}
    for name in _FAMILY_TARGETS:
        if not np.isnan(index := TARGETS[name].evaluate(table)):
            families = enumerate(TARGETS[name].info.classes)
            known |= {f"{name}={family}": index == number for number, family in families}
    columns = [np.broadcast_to(known.get(name, np.nan), table.shape) for name in QUANTITIES]
    return np.stack(columns, -1, dtype=np.float64)
