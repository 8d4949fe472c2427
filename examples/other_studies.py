"""Stand-ins for the studies whose data we lack, and the recurrent model."""

import numpy as np
import pandas as pd
from common import distance, odds_ratio, table

import unpooled as up


def screen(study):
    """A one-variable model for each covariate, as in the bacteraemia study."""
    pooled, patients, lines = study.federation("pooled"), study.federation("per patient"), []
    for column, bounds in study.bounds.items():
        formula, per = f"{study.outcome} ~ {column}", 1 if bounds == (0, 1) else study.rows[column].std()
        exact = up.glm(pooled, formula, "binomial")
        averaged = up.glm(patients, formula, "binomial", solver=up.FedAvg(), seed=0)
        cells = [(odds_ratio(fit, column, per), f"{fit.pvalues[column]:.2g}") for fit in (exact, averaged)]
        lines.append([column, *cells[0], *cells[1]])
    table("A screen of one-variable models", ["Variable", "Pooled", "p", "Per patient", "p"], lines)


def clusters(data):
    """Errors that allow for clusters, as in MORDOR. Aspirin varies within a hospital, and country doesn't."""
    rows = pd.read_csv(data / "ist/IST.csv", usecols=["HOSPNUM", "COUNTRY", "RXASP", "ID14"])
    rows = rows.assign(aspirin=(rows.RXASP == "Y").astype(int), uk=(rows.COUNTRY == "UK").astype(int))
    hospitals = up.Federation.from_frame(rows, site="HOSPNUM")
    fits = [
        up.glm(hospitals, "ID14 ~ aspirin + uk", "binomial", cluster=cluster, solver=up.FedAvg(), seed=0)
        for cluster in (None, up.SITE)
    ]
    table(
        "Cluster-robust errors",
        ["Term", "Independent patients", "Clustered by hospital", "Ratio of errors"],
        (
            [name, *(odds_ratio(fit, term) for fit in fits), f"{fits[1].bse[term] / fits[0].bse[term]:.2f}"]
            for term, name in {"aspirin": "Aspirin", "uk": "Hospital in the UK"}.items()
        ),
    )


def case_mix(data):
    """Four hospitals with unlike patients, as in the tuberculosis and H5N1 studies."""
    rows = pd.concat(
        pd.read_csv(file, header=None, usecols=[0, 1, 13], names=["age", "male", "grade"]).assign(hospital=k)
        for k, file in enumerate(sorted(data.glob("uci_heart/processed.*.data")))
    ).reset_index(drop=True)
    rows = rows.assign(disease=rows.grade > 0, equal=1 / rows.groupby("hospital").age.transform("size"))
    pooled, hospitals = up.Federation.from_frame(rows), up.Federation.from_frame(rows, site="hospital")
    methods = {
        "Pooled": (pooled, {}),
        "Per hospital, default FedAvg": (hospitals, {"solver": up.FedAvg()}),
        "Per hospital, 10 local steps": (hospitals, {"solver": up.FedAvg(local_steps=10)}),
        "Each hospital weighted equally": (hospitals, {"weights": "equal", "cov": "robust"}),
    }
    lines = {name: [name] for name in methods}
    for formula in ("disease ~ age + male", "disease ~ age + male + C(hospital)"):
        exact = up.glm(pooled, formula, "binomial")
        for name, (federation, options) in methods.items():
            fit = up.glm(federation, formula, "binomial", seed=0, **options)
            lines[name] += [odds_ratio(fit, "male"), f"{distance(fit, exact):.3f}"]
    header = ["Fit", "Odds ratio for men", "Distance", "With hospital terms", "Distance"]
    table("Units that differ in case mix", header, lines.values())
    shares = rows.groupby("hospital").disease.mean()
    print(f"\nThe share with disease runs from {shares.min():.0%} to {shares.max():.0%}.")


def first_day(data):
    """The MIMIC-III demo's stays that lasted a day, with the codes known by then.

    Diagnoses and procedures are coded at discharge, so they are left out.
    """

    def read(name, *times):
        return pd.read_csv(data / f"mimic3_demo/{name}.csv", parse_dates=list(times)).set_index("hadm_id")

    stays = read("ADMISSIONS", "admittime", "dischtime")
    services, wards = read("SERVICES", "transfertime"), read("ICUSTAYS", "intime")
    drugs = read("PRESCRIPTIONS", "startdate").sort_values("drug")
    events = pd.concat(
        pd.DataFrame({"code": code, "time": time}).reset_index()
        for code, time in [
            ("admitted " + stays.admission_type, stays.admittime),
            ("service " + services.curr_service, services.transfertime),
            ("ward " + wards.first_careunit, wards.intime),
            # A prescription has a date but no time, so it counts from the end of its day.
            (drugs.drug, drugs.startdate + pd.Timedelta("23:59:59")),
        ]
    ).reset_index(drop=True)
    events["hours"] = (events.time - events.hadm_id.map(stays.admittime)) / pd.Timedelta(hours=1)
    stays = stays[stays.dischtime - stays.admittime >= pd.Timedelta(hours=24)]
    codes = up.sequences(events, by="hadm_id", code="code", hours="hours")
    return stays[["subject_id"]].assign(died=stays.hospital_expire_flag, events=codes)


def mimic(data):
    stays, lines = first_day(data), []
    patients = up.Federation.from_frame(stays, site="subject_id")
    for name, l2 in {"default": None, "none": 0.0}.items():
        kind, solver = up.GRU("events"), up.FedAvg(rounds=60, l2=l2)
        model = up.train(patients, "died ~ 1", kind, solver=solver, seed=0)
        held_out = up.cross_validate(patients, "died ~ 1", kind, folds=5, by_site=True, solver=solver, seed=0)
        risks, folds = model.predict(stays), held_out.fold_aucs
        lines.append(
            [
                name,
                f"{risks.min():.2f} to {risks.max():.2f}",
                f"{up.evaluate(model, patients).auc:.2f}",
                f"{np.mean(folds):.2f} ({min(folds):.2f} to {max(folds):.2f})",
            ]
        )
    header = ["Penalty", "Fitted risks", "AUC on training rows", "Held-out AUC (range of 5 folds)"]
    table("The recurrent model on the MIMIC-III demo", header, lines)
    print(f"\n{stays.subject_id.nunique()} patients, {len(stays)} stays and {stays.died.sum()} deaths.")


def order():
    """Simulated stays in which only the order of two events bears on death."""

    def simulate(seed, n):
        rows = pd.DataFrame(up.simulation.ordered_events(seed, n).to_dict(as_series=False))
        codes = rows.events.str.split()
        # Every stay has one culture and one antibiotic, so their counts say nothing.
        counts = {code: [stay.count(code) for stay in codes] for code in "abcdefgh"}
        rows = rows.assign(unordered=[" ".join(np.sort(stay)) for stay in codes], **counts)
        return up.Federation.from_frame(rows, site=up.EACH_ROW)

    training, held_out = simulate(0, 2000), simulate(1, 5000)
    models = {
        "GRU, codes in order of time": ("died ~ 1", up.GRU("events", length=10)),
        "GRU, the same codes in alphabetical order": ("died ~ 1", up.GRU("unordered", length=10)),
        "Logistic, counts of the codes": ("died ~ " + " + ".join("abcdefgh"), None),
        "Logistic, told the true rule (the ceiling)": ("died ~ late", None),
    }
    lines = []
    for name, (formula, kind) in models.items():
        judged = up.evaluate(
            up.train(training, formula, kind, solver=up.FedAvg(rounds=100), seed=0), held_out
        )
        lines.append([name, f"{judged.auc:.3f}", f"{judged.log_loss:.3f}"])
    table("The recurrent model on simulated sequences", ["Model", "Held-out AUC", "Log-loss"], lines)
