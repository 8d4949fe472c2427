"""Seconds a round in Apple's pfl: FedAvg on a logistic model, all one-row users, one clipped step each.

It runs in an environment of its own:

python -m venv pfl-venv && pfl-venv/bin/pip install pfl==0.6.0 torch==2.13.0
pfl-venv/bin/python benchmarks/pfl_round.py UNITS FEATURES
"""

import os
import sys
import time

import numpy as np
import torch
from pfl.aggregate.simulate import SimulatedBackend
from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
from pfl.callback.base import TrainingProcessCallback
from pfl.data import FederatedDataset
from pfl.data.dataset import Dataset
from pfl.data.sampling import get_user_sampler
from pfl.hyperparam import NNTrainHyperParams
from pfl.metrics import Metrics
from pfl.model.pytorch import PyTorchModel
from pfl.privacy import CentrallyAppliedPrivacyMechanism, NormClippingOnly

ROUNDS = 5


class Logistic(torch.nn.Module):
    """The intercept is a column of ones, since pfl pays for each tensor of each user."""

    def __init__(self, terms):
        super().__init__()
        self.coefficients = torch.nn.Parameter(torch.zeros(terms))

    def loss(self, x, y):
        return torch.nn.functional.binary_cross_entropy_with_logits(x @ self.coefficients, y, reduction="sum")

    def metrics(self, x, y):
        return {}


class Clock(TrainingProcessCallback):
    def __init__(self):
        self.ends = []

    def after_central_iteration(self, aggregate_metrics, model, *, central_iteration):
        self.ends.append(time.perf_counter())
        return False, Metrics()


def simulate(units, features):
    rng = np.random.default_rng(0)
    x = np.column_stack([np.ones(units), rng.normal(size=(units, features))])
    y = rng.logistic(size=units) < x @ rng.normal(size=features + 1) / np.sqrt(features + 1)
    return torch.tensor(x, dtype=torch.float32), torch.tensor(y, dtype=torch.float32)


def train(x, y):
    """The model, and each round's seconds but the first's: pfl always evaluates in that one."""
    users = [Dataset(rows) for rows in zip(x.split(1), y.split(1), strict=True)]
    # This sampler cycles through the users, so each is in every cohort once.
    data = FederatedDataset(users.__getitem__, get_user_sampler("minimize_reuse", list(range(len(users)))))
    logistic, clock = Logistic(x.shape[1]), Clock()
    # Applied centrally, it still clips each update, and skips the empty noise step for each user.
    clipping = CentrallyAppliedPrivacyMechanism(NormClippingOnly(2, 1.0))
    FederatedAveraging().run(
        NNAlgorithmParams(
            central_num_iterations=ROUNDS + 1,
            evaluation_frequency=ROUNDS + 1,
            train_cohort_size=len(users),
            val_cohort_size=None,
        ),
        SimulatedBackend(data, None, postprocessors=[clipping]),
        PyTorchModel(logistic, torch.optim.SGD, torch.optim.SGD(logistic.parameters(), lr=1.0)),
        NNTrainHyperParams(local_num_epochs=1, local_learning_rate=1.0, local_batch_size=None),
        callbacks=[clock],
        send_metrics_to_platform=False,
    )
    return logistic, np.diff(clock.ends)


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    os.environ["PFL_PYTORCH_DEVICE"] = "cpu"  # Or pfl looks for a GPU at each tensor.
    torch.set_num_threads(1)  # Tensors of one row gain nothing from threads.
    _, seconds = train(*simulate(*map(int, sys.argv[1:])))
    print(f"{np.median(seconds):.4g}")
