"""The ensemble members of fitted stock estimators, and the user's column behind each input."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from probekit.errors import ProbekitError
from probekit.models.hooks import HookRunner
from probekit.models.inputs import TokenColumns
from probekit.models.sites import Sites
from probekit.models.staged_encoder import list_shifted_groups
from probekit.models.tabicl import get_group_size, list_tabicl_sites
from probekit.models.tabpfn.adapter import list_packed_groups
from probekit.models.tabpfn.sites import list_sites

DERIVED = "<derived>"  # an input that depends on several columns, such as an SVD component


class NetworkCall(NamedTuple):
    """One forward pass. `members[b]` is the member whose table is `features_BRC[b]`."""

    members: list[int]
    features_BRC: Tensor
    train_row_count: int


class Ensemble(ABC):
    """`sites[network]` are the hook points of each of the estimator's networks."""

    sites: dict[nn.Module, Sites]
    member_count: int

    def __init__(self, estimator: Any) -> None:
        self.estimator = estimator
        default_names = [f"x{index}" for index in range(estimator.n_features_in_)]
        names = getattr(estimator, "feature_names_in_", None)
        self.column_names = default_names if names is None else list(names)

    @contextmanager
    def track_members(self) -> Iterator[None]:
        """Follow the estimator's calls for the duration of a block."""
        yield

    @abstractmethod
    def prepare_call(
        self, network: Any, args: tuple[Any, ...], kwargs: dict[str, Any], runner: HookRunner
    ) -> NetworkCall:
        """Describe a forward pass that is about to start. This may change `kwargs`."""

    @abstractmethod
    def name_inputs(self, member: int) -> list[Hashable]:
        """Return the user's column, or `DERIVED`, behind each of the member's model inputs."""

    @abstractmethod
    def group_inputs(self, network: Any, features_RC: Tensor) -> TokenColumns:
        """Return the model inputs in each token."""


class TabPFNEnsemble(Ensemble):
    def __init__(self, estimator: Any) -> None:
        super().__init__(estimator)
        self.executor = estimator.executor_
        if estimator.fit_mode != "fit_preprocessors" or len(self.executor.get_devices()) > 1:
            raise ProbekitError(
                "`estimator` must have the default fit_mode='fit_preprocessors', and one device."
            )
        self.members = self.executor.ensemble_members
        self.member_count = len(self.members)
        networks = [models.get_any() for models in self.executor.model_caches]
        self.sites = {network: list_sites(network) for network in networks}
        self._pending: list[int] = []
        self._find_sources = cache(self._compute_sources)

    @contextmanager
    def track_members(self) -> Iterator[None]:
        """The network is not told which members it is given, so wrap the method that is."""
        call_model = self.executor._call_model
        indices = {id(member): index for index, member in enumerate(self.members)}

        def call_and_track(*, members: list[Any], **options: Any) -> Any:
            self._pending = [indices[id(member)] for member in members]
            return call_model(members=members, **options)

        if "_call_model" in vars(self.executor):
            raise ProbekitError("`estimator` is already being traced. Do not nest the blocks.")
        self.executor._call_model = call_and_track
        try:
            yield
        finally:
            del self.executor._call_model

    def prepare_call(
        self, network: Any, args: tuple[Any, ...], kwargs: dict[str, Any], runner: HookRunner
    ) -> NetworkCall:
        features_BRC, members = args[0].transpose(0, 1), self._pending
        if not members:
            raise ProbekitError("Another estimator that shares this network ran inside the block.")
        if len(members) > len(features_BRC):  # tabpfn has split them by their number of inputs
            members = [m for m in members if len(self._find_sources(m)) == features_BRC.shape[2]]
        self._pending = [member for member in self._pending if member not in members]
        # A chunked module calls its hooks once for each chunk.
        options = replace(kwargs["performance_options"], use_chunkwise_inference=False)
        if not all(point.is_output for point in runner.list_active_points()):
            options = replace(options, save_peak_memory_factor=None)
        kwargs["performance_options"] = options
        return NetworkCall(members, features_BRC, len(args[1]))

    def _preprocess(self, member: Any, test_rows: np.ndarray) -> Tensor:
        rows = torch.as_tensor(member.transform_X_test(test_rows)).float()
        if member.gpu_preprocessor is None:
            return rows
        train_rows = torch.as_tensor(np.asarray(member.X_train)).float()
        result = copy.deepcopy(member.gpu_preprocessor)(
            torch.cat([train_rows, rows]).to(self.executor.get_devices()[0]),
            feature_schema=member.feature_schema,
            num_train_rows=len(train_rows),
        )
        return result.x[len(train_rows) :].cpu()

    def _compute_sources(self, member: int) -> list[list[int]]:
        """Return the columns that each model input depends on, by making one missing at a time.

        tabpfn's own schema loses the names of reshaped and encoded columns.
        """
        count = len(self.estimator.inferred_feature_schema_.features)
        is_missing = np.vstack([np.zeros(count, bool), np.eye(count, dtype=bool)])
        rows = np.vstack([np.where(is_missing, np.nan, value) for value in (0.0, 1.0)])
        inputs = self._preprocess(self.members[member], rows).unflatten(0, (2, -1))
        is_changed = ~torch.isclose(inputs[:, 1:], inputs[:, :1], equal_nan=True).all(0)
        return [column.nonzero()[:, 0].tolist() for column in is_changed.T]

    def name_inputs(self, member: int) -> list[Hashable]:
        names = self.column_names
        features = self.estimator.inferred_feature_schema_.features
        if hasattr(self.estimator, "feature_names_in_") and features[0].name.startswith("input_"):
            names = [feature.name.removeprefix("input_") for feature in features]
        return [
            names[each[0]] if len(each) == 1 else DERIVED for each in self._find_sources(member)
        ]

    def group_inputs(self, network: Any, features_RC: Tensor) -> TokenColumns:
        count = features_RC.shape[1]
        if hasattr(network, "icl_blocks"):
            return list_shifted_groups(count, network.feature_group_size)
        groups = list_packed_groups(count, network.features_per_group)
        if not hasattr(network, "add_thinking_rows"):
            return groups
        # v2.5 and v2.6 remove constant inputs before they group the rest.
        kept = (features_RC != features_RC[:1]).any(0).nonzero()[:, 0].tolist()
        return [tuple(kept[i] for i in group if i < len(kept)) for group in groups[:-1]] + groups[
            -1:
        ]


class TabICLEnsemble(Ensemble):
    def __init__(self, estimator: Any) -> None:
        super().__init__(estimator)
        if getattr(estimator, "model_kv_cache_", None) is not None:
            raise ProbekitError("`estimator` must have TabICL's default kv_cache=False.")
        self.group_size = get_group_size(estimator.model_)
        configs = estimator.ensemble_generator_.ensemble_configs_
        self.shuffles = [shuffle for pairs in configs.values() for shuffle, _ in pairs]
        self.member_count, self._next_member = len(self.shuffles), 0
        self.sites = {estimator.model_: list_tabicl_sites(estimator.model_)}

    def prepare_call(
        self, network: Any, args: tuple[Any, ...], kwargs: dict[str, Any], runner: HookRunner
    ) -> NetworkCall:
        first, end = self._next_member, self._next_member + len(kwargs["X"])
        self._next_member = end % self.member_count
        return NetworkCall(list(range(first, end)), kwargs["X"], kwargs["y_train"].shape[1])

    def name_inputs(self, member: int) -> list[Hashable]:
        columns = np.arange(len(self.column_names))
        if transformers := getattr(self.estimator.X_encoder_.tfm_, "transformers_", None):
            columns = np.array(
                [i for name, _, each in transformers if name != "remainder" for i in each]
            )
        kept = columns[self.estimator.ensemble_generator_.unique_filter_.features_to_keep_]
        return [self.column_names[column] for column in kept[list(self.shuffles[member])]]

    def group_inputs(self, network: Any, features_RC: Tensor) -> TokenColumns:
        return list_shifted_groups(features_RC.shape[1], self.group_size)


def open_ensemble(estimator: Any) -> Ensemble:
    """Raise `ProbekitError` unless `estimator` is a fitted stock estimator in a supported mode."""
    if hasattr(estimator, "executor_"):
        return TabPFNEnsemble(estimator)
    if hasattr(estimator, "ensemble_generator_") and hasattr(estimator, "classes_"):
        return TabICLEnsemble(estimator)
    raise ProbekitError(
        f"`estimator` is an unfitted or unsupported {type(estimator).__name__}; expected a fitted "
        "TabPFNClassifier, TabPFNRegressor or TabICLClassifier."
    )
