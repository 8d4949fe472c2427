import importlib
from pathlib import Path

import pandas as pd
import pytest


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "examples")
    return importlib.import_module("patients_as_units")


def test_patients_as_units_match_the_pooled_fit_and_privacy_costs_little(example, data):
    pima, _ = example.studies(data)
    methods = [("pooled", None), ("per patient", None), ("per group", None), ("per patient", "distributed")]
    (pooled, _), *federated, (private, moved) = example.compare(pima, methods, repeats=2).values()
    assert pooled == pytest.approx(0.83, abs=0.01)
    for aucs, distance in federated:
        assert aucs == pytest.approx(pooled, abs=0.002)
        assert distance < 0.05
    assert 0.78 < private.mean() < pooled.mean()
    assert moved > 0.05


def test_the_mimic_sequences_hold_no_drug_that_may_be_from_after_the_first_day(example, data):
    stays = example.other_studies.first_day(data)
    admitted = pd.read_csv(data / "mimic3_demo/ADMISSIONS.csv", index_col="hadm_id").admittime
    drugs = pd.read_csv(data / "mimic3_demo/PRESCRIPTIONS.csv")
    early = drugs[drugs.startdate <= drugs.hadm_id.map(admitted)]
    allowed = set(
        zip(early.hadm_id, early.drug.str.strip().str.replace(r"\s+", "_", regex=True), strict=True)
    )
    codes = stays.events.str.split().explode()
    given = codes[~codes.str.match("admitted_|service_|ward_")]
    assert len(given) > 500
    assert set(given.items()) <= allowed
