"""The training step: compilation, the optimizer, and the pretraining losses."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from probekit import Prior, ProbeSetup, make_job
from probekit.activations.batches import EncodedBatch
from probekit.data.batch import TableBatch
from probekit.devices import fork_rng
from probekit.distributed import DistributedContext
from probekit.models.tabpfn.checkpoints import create_network, get_block_matrices
from probekit.probes.registry import PROBES
from probekit.probes.standard import StandardProbe
from probekit.training.graph_objective import GraphObjective, compute_ranking_loss
from probekit.training.objective import Objective
from probekit.training.optimizers import AdamW, Muon, get_learning_rate_scale
from probekit.training.pretraining_batches import BIN_COUNT, make_masked_batch, sample_batches
from probekit.training.pretraining_config import PretrainingConfig
from probekit.training.pretraining_objective import PretrainingModel, PretrainingObjective
from probekit.training.probe_batch import ProbeBatch
from probekit.training.probe_run import ProbeModel
from probekit.training.trainer import Learner, Trainer

OPTIONS = {"steps": 3, "learning_rate": 1e-2, "weight_decay": 0.01, "schedule": None}


def test_whole_step_compiles_to_one_graph_and_equals_the_eager_step(tiny, small_prior):
    """From the tables, through the encoder, the probe, the loss and its gradient, to the update."""
    job = make_job("standard", 1, tokens=2, depth=1, attention="cells")
    batch = TableBatch.from_tables([small_prior.table("val", index) for index in range(3)])
    with fork_rng(0):
        initial = StandardProbe(ProbeSetup(1, tiny.info.width, lambda: tiny, job.options))

    def run_step(learner, batch):
        tokens = tiny.capture(batch, [1])
        learner.sums += learner.compute_gradients(
            ProbeBatch(5, tokens, {"edges": batch.adjacency}, {})
        )
        learner.update()

    weights = []
    for function in run_step, torch.compile(run_step, fullgraph=True, backend="aot_eager"):
        probe = copy.deepcopy(initial)
        model = ProbeModel(probe, job)
        learner = Learner("probe", model, GraphObjective(job), probe.hidden_matrices(), **OPTIONS)
        learner.optimizer.learning_rate.fill_(1e-2)
        with torch._dynamo.config.patch(trace_autograd_ops=True):
            function(learner, batch)
        weights.append(probe.state_dict())
    assert not torch.equal(weights[0]["head.bias"], initial.head.bias)
    torch.testing.assert_close(*weights, atol=1e-4, rtol=0)


class OperationRecorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        self.names.add(operation.overloadpacket.__name__)
        return operation(*arguments, **options or {})


def list_uncapturable_operations(learner, batch):
    """Return the step's operations that read a tensor on the host, or copy one from it."""
    with OperationRecorder() as recorder:
        learner.sums += learner.compute_gradients(batch)
        learner.update()
    assert "cat" in recorder.names
    reads = {
        "_local_scalar_dense",
        "item",
        "is_nonzero",
        "equal",
        "nonzero",
        "_unique2",
        "masked_select",
    }
    return recorder.names & {*reads, "lift_fresh"}


@pytest.mark.parametrize("name", [name for name, each in PROBES.items() if each.is_pure])
def test_step_of_pure_probe_can_be_captured(tiny, small_prior, name):
    job = make_job(name, 2)
    probe = PROBES[name](ProbeSetup(2, tiny.info.width, lambda: tiny, job.options))
    tables = TableBatch.from_tables([small_prior.table("val", index) for index in range(2)])
    encoded = EncodedBatch([0, 1], 5, {"edges": tables.adjacency}, tiny.capture(tables, [0, 1, 2]))
    batch = ProbeBatch.from_encoded(encoded, [job.recipe], 0, range(2))
    learner = Learner(
        name, ProbeModel(probe, job), GraphObjective(job), probe.hidden_matrices(), **OPTIONS
    )
    assert not list_uncapturable_operations(learner, batch)
    probe.register_forward_hook(lambda _, __, logits: logits + logits.sum().item())
    assert list_uncapturable_operations(learner, batch)


def test_pretraining_step_can_be_captured():
    model = PretrainingModel(create_network(emsize=16, nlayers=1, nhead=2), [1])
    matrices = get_block_matrices(model.network)
    learner = Learner(
        "model", model, PretrainingObjective(), matrices, **OPTIONS, compute="float16"
    )
    for batch in sample_batches(PretrainingConfig(width=16, objective="joint", batch_size=1), 0):
        assert not list_uncapturable_operations(learner, batch)


@pytest.mark.parametrize("shape", [(32, 32), (64, 16), (16, 64)])
def test_muon_equals_torch(shape):
    generator = torch.Generator().manual_seed(0)
    initial = torch.randn(shape, generator=generator)
    actual, expected = (nn.Parameter(initial.clone()) for _ in range(2))
    optimizers = [
        Muon([actual], lr=torch.tensor(0.01), weight_decay=0.1, dtype=torch.float32),
        torch.optim.Muon([expected], lr=0.01, weight_decay=0.1, adjust_lr_fn="match_rms_adamw"),
    ]
    for _ in range(4):
        actual.grad = torch.randn(shape, generator=generator)
        expected.grad = actual.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    # torch's iterates in bfloat16.
    assert (actual - expected).norm() < 0.03 * (expected - initial).norm()


def test_adamw_equals_torch():
    actual, expected = (nn.Parameter(torch.arange(5.0)) for _ in range(2))
    optimizers = [
        AdamW([actual], lr=torch.tensor(0.01), weight_decay=0.1),
        torch.optim.AdamW([expected], lr=0.01, weight_decay=0.1),
    ]
    for step in range(4):
        actual.grad = expected.grad = torch.arange(step, step + 5.0).sin()
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(actual, expected)


def test_ranking_loss_ignores_shifts_the_diagonal_and_empty_graphs():
    truth, logits = torch.zeros(2, 3, 3), (50 * torch.eye(3)).repeat(2, 1, 1)
    truth[0, 0, 1], logits[0, 0, 1] = 1, np.log(5)  # half of the mass over the six pairs
    for shift in 0, 7:
        actual = compute_ranking_loss(logits + shift, truth)
        torch.testing.assert_close(actual, torch.tensor([2.0, 1.0]).log())


def test_schedules():
    steps = 0, 49, 500, 750, 999
    trapezoid = [get_learning_rate_scale("trapezoid", step, 1000) for step in steps]
    assert trapezoid == pytest.approx([0.02, 1, 1, 0.5, 0.002])
    cosine = [get_learning_rate_scale("cosine", step, 1000) for step in (0, 500, 1000)]
    assert cosine == pytest.approx([1, 0.5, 0])


def test_float16_overflow_skips_the_gradient_and_halves_the_loss_scale():
    class Sum(Objective):
        def compute_loss(self, outputs, batch):
            return outputs.float().sum(), torch.zeros(1)

    model = nn.Linear(2, 1, bias=False)
    learner = Learner("model", model, Sum(), [], **OPTIONS | {"weight_decay": 0}, compute="float16")
    trainer, initial, scale = (
        Trainer([learner], DistributedContext()),
        model.weight.clone(),
        learner.loss_scale.item(),
    )
    trainer.step([torch.full((1, 2), 1e3)])
    assert torch.equal(model.weight, initial) and learner.loss_scale == scale / 2
    trainer.step([torch.ones(1, 2)])
    assert (model.weight < initial).all()


def test_masked_batch_hides_exactly_the_cells_that_it_scores():
    tables = [Prior(test_variables=[6], test_rows=128).table("val", index) for index in range(4)]
    batch = make_masked_batch(np.random.default_rng(0), tables, 16)
    assert batch.weights_BK.sum().item() == pytest.approx(1)
    for index, table in enumerate(tables):
        is_scored = batch.weights_BK[index] > 0
        rows, columns = np.divmod(batch.cell_indices_BK[index, is_scored].numpy(), 7)
        is_hidden = batch.values_BRV[index].isnan().numpy()
        assert is_hidden[rows, columns].all() and is_hidden.sum() == len(rows)
        assert 0.05 <= is_hidden.mean() <= 0.3
        ranks = table.values.argsort(0).argsort(0)[rows, columns]
        assert np.array_equal(batch.bins_BK[index, is_scored], ranks * BIN_COUNT // 128)


def test_masked_loss_falls_below_uniform_prediction():
    prior = Prior(
        test_variables=[2],
        test_rows=32,
        graphs=["scale_free_in"],
        mechanisms=["linear"],
        noises=["gaussian"],
    )
    with fork_rng(0):
        model = PretrainingModel(create_network(emsize=32, nlayers=2, nhead=2), [2])
    options = OPTIONS | {"steps": 150}
    learner = Learner(
        "model", model, PretrainingObjective(), get_block_matrices(model.network), **options
    )
    trainer, rng = Trainer([learner], DistributedContext()), np.random.default_rng(0)
    for step in range(150):
        tables = [prior.table("val", 8 * step + index) for index in range(8)]
        trainer.step([make_masked_batch(rng, tables, 32)])
    assert np.mean([row[0] for row in learner.read_metrics()[-30:]]) < np.log(BIN_COUNT) - 0.05


@pytest.mark.parametrize("prior", ["paper", "wide"])
def test_objective_batches_are_distinct_and_reproducible(prior):
    expected = {
        "label": ["LabelBatch"],
        "masked": ["MaskedBatch"],
        "joint": ["MaskedBatch", "LabelBatch"],
    }
    for objective, names in expected.items():
        config = PretrainingConfig(objective=objective, prior=prior, steps=10, batch_size=2)
        batches = sample_batches(config, 7)
        assert [type(batch).__name__ for batch in batches] == names
        torch.testing.assert_close(
            batches, sample_batches(config, 7), equal_nan=True, atol=0, rtol=0
        )
