"""One table as a network takes it, and which of its columns each token stands for."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from probekit.data.tables import check_size, validate_arrays
from probekit.errors import ProbekitError
from probekit.models.columns import convert_columns, fill_missing, standardize_by_train_rows

if TYPE_CHECKING:
    from probekit.models.network_encoder import NetworkEncoder

TARGET, TARGET_INDEX = "<target>", -1
type TokenColumns = list[tuple[int, ...]]


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class TokenMap:
    """`tokens[t]` names the columns in token t. Any class tokens follow these.

    `train_rows` and `test_rows` say where those rows are at a hook point: v2.5 and v2.6 put rows
    of their own first.
    """

    tokens: tuple[tuple[Hashable, ...], ...]
    train_rows: slice
    test_rows: slice

    def tokens_of(self, *columns: Hashable) -> list[int]:
        """Return the tokens that hold any of `columns`. An unknown one is a `ProbekitError`."""
        known = dict.fromkeys(column for group in self.tokens for column in group)
        if unknown := [column for column in columns if column not in known]:
            raise ProbekitError(f"There is no column {unknown[0]!r}. Use one of {list(known)}.")
        return [token for token, group in enumerate(self.tokens) if set(group) & set(columns)]

    def __repr__(self) -> str:
        train, test = (rows.stop - rows.start for rows in (self.train_rows, self.test_rows))
        sizes = f"{train} training and {test} test rows, {len(self.tokens)} tokens"
        return f"<{type(self).__name__}: {sizes}>"


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class ModelInput(TokenMap):
    """The result of `HookedModel.task` or `HookedModel.table`.

    Attributes:
        tokens: The names of the columns in each token.
        train_rows: The slice of the training rows at a hook point.
        test_rows: The slice of the test rows.
        features: The model's input, [rows, 1, features].
        labels: [training rows, 1]. A regressor gets `(y - center) / scale`.
        flags: The intervention flags [rows, variables] of a table, or None for a task.
        classes: The sorted classes, or None for a regressor.
    """

    features: Tensor
    labels: Tensor
    flags: Tensor | None = None
    classes: Any = None
    center: float = 0.0
    scale: float = 1.0

    def encode_targets(self, y_test: ArrayLike) -> Tensor:
        """Return the class index, or a regressor's z-score, of each test row."""
        targets, count = np.asarray(y_test).ravel(), self.test_rows.stop - self.test_rows.start
        if len(targets) != count or not count or pd.isna(targets).any():
            raise ProbekitError(f"`y_test` must have one label for each of the {count} test rows.")
        if self.classes is None:
            return torch.from_numpy((targets - self.center) / self.scale).to(self.labels)
        if not np.isin(targets, self.classes).all():
            raise ProbekitError("`y_test` has a class that `y_train` lacks. Drop those rows.")
        return torch.from_numpy(np.searchsorted(self.classes, targets)).to(self.labels.device)


def standardize_labels(labels_BN: Tensor) -> Tensor:
    """Z-score each table's labels, for a regressor."""
    std, mean = torch.std_mean(labels_BN, 1, correction=0, keepdim=True)
    return (labels_BN - mean) / torch.where(std > 0, std, 1)


def name_tokens(
    tokens: TokenColumns, names: Sequence[Hashable]
) -> tuple[tuple[Hashable, ...], ...]:
    """Replace the index of each column by its name, once in each token."""
    names = [*names, TARGET]
    return tuple(tuple(dict.fromkeys(names[index] for index in group)) for group in tokens)


def _join_rows(X_train: Any, X_test: Any) -> pd.DataFrame:
    """Match the columns by name if both parts have the same names, and else by position."""
    train = pd.DataFrame(X_train)
    if X_test is None:
        return train
    test = pd.DataFrame(X_test)
    if hasattr(X_train, "columns") and hasattr(X_test, "columns"):
        test = test if test.columns.equals(train.columns) else test[train.columns]
    joined = pd.concat([train, test.set_axis(train.columns, axis=1)], ignore_index=True)
    return joined.astype(dict.fromkeys(train.select_dtypes("category"), "category"))


def make_task(
    encoder: NetworkEncoder,
    X_train: ArrayLike,
    y_train: ArrayLike,
    X_test: ArrayLike | None,
    *,
    intervened: ArrayLike | None = None,
    grouped: bool = False,
) -> ModelInput:
    """Return a prediction task, or without `X_test` a table with intervention flags."""
    is_regressor = encoder.criterion is not None
    try:
        frame, targets = _join_rows(X_train, X_test), np.asarray(y_train)
        targets = targets.reshape(np.shape(X_train)[0])
        if pd.isna(targets).any() or (is_regressor and np.isinf(targets.astype(float)).any()):
            raise ValueError("a label is missing or infinite")
        classes, codes = np.unique(targets, return_inverse=True)
    except (TypeError, ValueError, KeyError, IndexError) as error:
        raise ProbekitError(
            "`X_train` and `X_test` must be [rows, columns] with the same columns, "
            f"and `y_train` must have one label for each training row ({error})."
        ) from error
    train_row_count, (row_count, column_count) = len(targets), frame.shape
    for count in train_row_count, row_count:
        check_size(count, column_count + 1, "The task")
    if not is_regressor and len(classes) > (encoder.max_classes or len(classes)):
        raise ProbekitError(
            f"`y_train` has {len(classes)} classes, and this classifier takes "
            f"{encoder.max_classes}. Cut the target into bins, or use a regressor."
        )

    numbers = convert_columns(frame, encoder.missing_category, train_row_count)
    values, is_missing = fill_missing(numbers, train_row_count)
    z_scores = standardize_by_train_rows(values, train_row_count)
    z_scores[is_missing & encoder.accepts_missing] = np.nan
    flags, device = None, encoder.device
    if X_test is None:
        flags = torch.tensor(validate_arrays(values, intervened)[1].copy(), device=device)
    features, tokens = encoder.pack_columns(
        torch.tensor(z_scores, dtype=torch.float32, device=device), flags, grouped=grouped
    )
    labels = targets.astype(float) if is_regressor else codes
    center, scale = (labels.mean(), labels.std() or 1) if is_regressor else (0, 1)
    first = encoder.thinking_row_count
    return ModelInput(
        features=features[:, None],
        labels=torch.tensor((labels[:, None] - center) / scale, dtype=torch.float32, device=device),
        flags=flags,
        tokens=name_tokens(tokens, list(frame.columns)),
        train_rows=slice(first, first + train_row_count),
        test_rows=slice(first + train_row_count, first + row_count),
        classes=None if is_regressor else classes,
        center=float(center),
        scale=float(scale),
    )
