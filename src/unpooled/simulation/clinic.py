"""Patients with public bounds, for judging private analyses; and sequences in which only order matters."""

import numpy as np
import polars as pl

from unpooled.numerics.families import expit
from unpooled.simulation.designs import Simulated

BOUNDS = {
    "age": (18, 100),
    "male": (0, 1),
    "bmi": (10, 70),
    "sbp": (60, 250),
    "smoker": (0, 1),
    "creatinine": (0, 15),
    "diabetes": (0, 1),
    "pulse": (20, 220),
    "albumin": (1, 6),
}
SLOPES = (0.04, 0.4, 0.05, 0.01, 0.7, 0.3, 0.5, 0.0, -0.5)
_MEANS = (62, 0.5, 28, 135, 0.2, 1.25, 0.15, 80, 3.8)


def clinic(seed: int, n: int = 2000, covariates: int = 9, risk: float = 0.25, sites: int = 5) -> Simulated:
    """`event` is logistic in the first few covariates of `BOUNDS`, with `SLOPES`.

    `y` is another 0/1 outcome, on which `treated` acts. Both it and the treatment are curved in age.
    """
    rng = np.random.default_rng(seed)
    z = (0.5 * rng.standard_normal(n) + rng.standard_normal((9, n))) / 1.25**0.5
    columns = [62 + 13 * z[0], z[1] > 0, 28 + 5 * z[2], 135 + 20 * z[3], z[4] > 0.84]
    columns += [1.1 * np.exp(0.5 * z[5]), z[6] > 1.04, 80 + 15 * z[7], 3.8 - 0.5 * z[8]]
    x = np.clip(np.transpose(columns), *np.transpose(list(BOUNDS.values())))[:, :covariates]
    signal = (x - _MEANS[:covariates]) @ SLOPES[:covariates]
    eta = np.log(risk / (1 - risk)) + signal
    treated = rng.random(n) < expit(-0.4 + 0.6 * signal + 0.1 * z[0] ** 2)
    risks = expit(eta + 0.1 * z[0] ** 2 + np.array([[0], [-0.6]]))
    names = list(BOUNDS)[:covariates]
    outcomes = {
        "event": rng.random(n) < expit(eta),
        "y": rng.random(n) < np.where(treated, risks[1], risks[0]),
    }
    rows = {
        "site": rng.integers(sites, size=n),
        "treated": treated,
        **outcomes,
        **dict(zip(names, x.T, strict=True)),
    }
    return Simulated(pl.DataFrame(rows), names, float(np.mean(risks[1] - risks[0])))


def ordered_events(seed: int, n: int = 2000) -> pl.DataFrame:
    """Every stay has one culture and one antibiotic among other events.

    The risk is high if the antibiotic is later.
    """
    rng = np.random.default_rng(seed)
    stays = [
        rng.permutation(["culture", "antibiotic", *rng.choice(list("abcdefgh"), rng.integers(3, 9))]).tolist()
        for _ in range(n)
    ]
    late = np.array([stay.index("antibiotic") > stay.index("culture") for stay in stays])
    died = rng.random(n) < np.where(late, 0.6, 0.1)
    return pl.DataFrame(
        {
            "site": rng.integers(4, size=n),
            "events": [" ".join(stay) for stay in stays],
            "late": late,
            "died": died,
        }
    )
