"""Other libraries on the pooled rows: python -m races.peers PEER FILE COVARIATE...

A peer imports its library and makes what it is given, and returns the work to be timed. That gives values,
and their errors where they should equal ours. As a process, all of it is timed, with reading the file.
"""

import json
import re
import sys
import warnings
from functools import partial

import numpy as np
import pandas as pd

HORIZON = 365
# The loosest at which every solver here comes within a twentieth of a standard error.
_TOLERANCE = 1e-6
# Our limit on the parameters of the quadratic membership model.
_QUADRATIC = 250


def _matrix(rows, names):
    return pd.get_dummies(rows[names], drop_first=True).to_numpy(float)


def _logistic(solver="newton-cholesky", C=np.inf, tol=_TOLERANCE):
    from sklearn.linear_model import LogisticRegression

    return LogisticRegression(C=C, solver=solver, tol=tol, max_iter=500)


def _coefficients(fit):
    return (np.r_[fit.intercept_, fit.coef_.ravel()],)


def _estimates(fit):
    return np.asarray(fit.params), np.asarray(fit.bse)


def sklearn_logistic(rows, names):
    model, x, y = _logistic(), _matrix(rows, names), rows.died.to_numpy()
    return lambda: _coefficients(model.fit(x, y))


def sklearn_poisson(rows, names):
    from sklearn.linear_model import PoissonRegressor

    model, x = PoissonRegressor(alpha=0, solver="newton-cholesky", tol=_TOLERANCE), _matrix(rows, names)
    return lambda: _coefficients(model.fit(x, rows.visits.to_numpy()))


def _glum(family, outcome, rows, names):
    from glum import GeneralizedLinearRegressor

    model = GeneralizedLinearRegressor(family=family, alpha=0, gradient_tol=_TOLERANCE, drop_first=True)
    x = rows[names] if "c0" in names else _matrix(rows, names)
    return lambda: _coefficients(model.fit(x, rows[outcome].to_numpy()))


glum_logistic, glum_poisson = partial(_glum, "binomial", "died"), partial(_glum, "poisson", "visits")


def _statsmodels(kind, outcome, rows, names):
    """Logit and Poisson take Newton steps, which are several times faster than GLM's least squares."""
    from statsmodels.discrete import discrete_model

    model, x = getattr(discrete_model, kind), np.c_[np.ones(len(rows)), _matrix(rows, names)]
    return lambda: _estimates(model(rows[outcome].to_numpy(), x, check_rank=False).fit(disp=0, tol=1e-4))


statsmodels_logistic = partial(_statsmodels, "Logit", "died")
statsmodels_poisson = partial(_statsmodels, "Poisson", "visits")


def statsmodels_logit_formula(rows, names):
    from statsmodels.formula.api import logit

    return lambda: _estimates(logit("died ~ " + " + ".join(names), rows).fit(disp=0))


def statsmodels_glm_formula(rows, names):
    from statsmodels.api import families, formula

    return lambda: _estimates(
        formula.glm("died ~ " + " + ".join(names), rows, family=families.Binomial()).fit()
    )


def doubleml(rows, names):
    from doubleml import DoubleMLData, DoubleMLIRM
    from sklearn.linear_model import LinearRegression

    data = DoubleMLData.from_arrays(_matrix(rows, names), rows.y.to_numpy(), rows.treated.to_numpy())
    return lambda: (DoubleMLIRM(data, LinearRegression(), _logistic(), n_folds=5).fit().coef,)


def _arrays(rows, names, outcome="y"):
    return _matrix(rows, names), rows.treated.to_numpy(), rows[outcome].to_numpy(), rows.site.to_numpy()


def _means(x, w, y):
    """Ridge's Cholesky solver is scikit-learn's fastest for least squares."""
    from sklearn.linear_model import Ridge

    if y.dtype.kind == "i":
        return [_logistic().fit(x[w == arm], y[w == arm]).predict_proba(x)[:, 1] for arm in (0, 1)]
    return [Ridge(1e-6, copy_X=False).fit(x[w == arm], y[w == arm]).predict(x) for arm in (0, 1)]


def _scores(w, y, e, means):
    treated, control = w / e, (1 - w) / (1 - e)
    errors = treated / treated.mean() * (y - means[1]) - control / control.mean() * (y - means[0])
    return means[1] - means[0] + errors


def _chances(x, w):
    return _logistic().fit(x, w).predict_proba(x)[:, 1]


def sklearn_plain_aipw(rows, names):
    """One propensity model and no checks: the least that a pooled analysis could do."""
    x, w, y, _ = _arrays(rows, names)
    _logistic()
    return lambda: ([_scores(w, y, _chances(x, w), _means(x, w, y)).mean()],)


def _same_steps(solver, outcome, rows, names):
    """The default's steps, but for its balance, overlap and site tests, and its sandwich variance.

    Weights are chosen by Akaike's criterion, which like ours needs no second fit.
    """
    from sklearn.discriminant_analysis import QuadraticDiscriminantAnalysis
    from sklearn.preprocessing import PolynomialFeatures, scale

    raw, w, y, labels = _arrays(rows, names, outcome)
    site = np.unique(labels, return_inverse=True)[1]
    sites, width, every = site.max() + 1, (raw.shape[1] + 1) * (raw.shape[1] + 2) // 2, np.arange(len(w))
    model = partial(_logistic, solver, tol=1e-4)

    def work():
        x = scale(raw)
        local = [model(C=6).fit(x[site == k], w[site == k]).predict_proba(x)[:, 1] for k in range(sites)]
        candidates = [(model(C=6).fit(x, site).predict_proba(x), (sites - 1) * (x.shape[1] + 1))]
        if width <= np.bincount(site).min() / 3:
            if (sites - 1) * width <= _QUADRATIC:
                z = PolynomialFeatures(include_bias=False).fit_transform(x)
                candidates.append((model(C=0.25).fit(z, site).predict_proba(z), (sites - 1) * width))
            if "c0" not in names:
                densities = QuadraticDiscriminantAnalysis().fit(x, site)
                candidates.append((densities.predict_proba(x), (sites - 1) * width))
        weights, _ = min(candidates, key=lambda each: each[1] - np.log(each[0][every, site]).sum())
        local = np.transpose(local)
        _scores(w, y, local[every, site], _means(np.c_[x, np.eye(sites)[site, 1:]], w, y))
        return ([_scores(w, y, (weights * local).sum(axis=1), _means(x, w, y)).mean()],)

    return work


sklearn_steps_newton = partial(_same_steps, "newton-cholesky", "y")
sklearn_steps_lbfgs = partial(_same_steps, "lbfgs", "y")
sklearn_binary_steps = partial(_same_steps, "lbfgs", "died")


def sklearn_closer_looks(rows, names):
    """Plain AIPW, by subgroup, at three trims, and refitted without each site."""
    x, w, y, site = _arrays(rows, names)
    _logistic()

    def scores(kept):
        e = _chances(x[kept], w[kept])
        return e, _scores(w[kept], y[kept], e, _means(x[kept], w[kept], y[kept]))

    def work():
        e, whole = scores(slice(None))
        parts = [x[:, 0] > 0, x[:, 0] <= 0, *(abs(e - 0.5) < 0.5 - trim for trim in (0.01, 0.05, 0.1))]
        looks = [whole, *(whole[part] for part in parts), *(scores(site != k)[1] for k in np.unique(site))]
        return ([each.mean() for each in looks][:1],)

    return work


def sklearn_boosting(rows, names):
    """Our number of trees, depth and rates of learning, in as many folds, with one propensity model."""
    from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor

    x, w, y, _ = _arrays(rows, names)
    options = {"max_iter": 60, "max_depth": 3, "max_bins": 32, "early_stopping": False}

    def work():
        fold, e, means = np.arange(len(w)) % 5, np.empty(len(w)), np.empty((2, len(w)))
        for held in (fold == k for k in range(5)):
            chances = HistGradientBoostingClassifier(**options).fit(x[~held], w[~held])
            e[held] = chances.predict_proba(x[held])[:, 1]
            for arm, kept in enumerate([~held & (w == 0), ~held & (w == 1)]):
                means[arm, held] = (
                    HistGradientBoostingRegressor(learning_rate=0.25, **options)
                    .fit(x[kept], y[kept])
                    .predict(x[held])
                )
        return ([_scores(w, y, e, means).mean()],)

    return work


def sklearn_trial(rows, names):
    x, w, y, _ = _arrays(rows, names)
    x = np.c_[x, pd.get_dummies(rows.site, drop_first=True)]
    _logistic()
    return lambda: ([np.diff(_means(x, w, y), axis=0).mean()],)


def sklearn_imputation(rows, names):
    """Twenty chains of five cycles, over the columns that lack values."""
    from sklearn.experimental import enable_iterative_imputer  # noqa: F401
    from sklearn.impute import IterativeImputer

    known, y = _matrix(rows, [*names, "died"]), rows.died.to_numpy()
    imputer = partial(IterativeImputer, sample_posterior=True, max_iter=5, skip_complete=True)

    def fit(seed):
        return _coefficients(_logistic().fit(imputer(random_state=seed).fit_transform(known)[:, :-1], y))[0]

    return lambda: (np.mean([*map(fit, range(20))], axis=0),)


def sklearn_network(rows, names):
    from sklearn.neural_network import MLPClassifier

    x, y = _matrix(rows, names), rows.died.to_numpy()
    options = {"learning_rate_init": 0.01, "batch_size": 1000, "n_iter_no_change": 3, "random_state": 0}
    return lambda: ([MLPClassifier([8], "tanh", **options).fit(x, y).loss_],)


def lifelines_cox(rows, names):
    from lifelines import CoxPHFitter

    given = pd.get_dummies(rows[[*names, "days", "event"]], drop_first=True, dtype=float)

    def work():
        fit = CoxPHFitter().fit(given, "days", "event")
        return fit.params_.to_numpy(), fit.standard_errors_.to_numpy()

    return work


def statsmodels_cox(rows, names):
    from statsmodels.duration.hazard_regression import PHReg

    x = _matrix(rows, names)
    return lambda: _estimates(PHReg(rows.days.to_numpy(), x, rows.event.to_numpy(), ties="efron").fit())


def statsmodels_cox_on_a_tenth(rows, names):
    """Its time and memory grow as rows times event times, so a tenth of the rows gives a lower bound."""
    work = statsmodels_cox(rows[::10], names)
    return lambda: work()[:0]


def lifelines_weighted_cox(rows, names):
    """One propensity model. It has no robust errors, whose time in lifelines grows as the rows squared."""
    from lifelines import CoxPHFitter, KaplanMeierFitter

    x, w, _, _ = _arrays(rows, names)
    _logistic()

    def work():
        given = rows[["treated", "days", "event"]].assign(weight=1 / abs(1 - w - _chances(x, w)))
        for _, arm in given.groupby("treated"):
            KaplanMeierFitter().fit(arm.days, arm.event, weights=arm.weight)
        return (CoxPHFitter().fit(given, "days", "event", weights_col="weight").params_.to_numpy(),)

    return work


def _by_arm(rows, curve):
    """`curve` gives times and values."""
    arms = [
        (arm.days.to_numpy(), (arm.event + 2 * arm.other).to_numpy()) for _, arm in rows.groupby("treated")
    ]
    return lambda: ([at_horizon(*curve(*arm)) for arm in arms],)


def at_horizon(times, values):
    return values[np.searchsorted(times, HORIZON, "right") - 1]


def statsmodels_kaplan_meier(rows, _):
    from statsmodels.duration.survfunc import SurvfuncRight

    return _by_arm(
        rows, lambda days, cause: ((fit := SurvfuncRight(days, cause == 1)).surv_times, fit.surv_prob)
    )


def statsmodels_incidence(rows, _):
    from statsmodels.duration.survfunc import CumIncidenceRight

    return _by_arm(rows, lambda days, cause: ((fit := CumIncidenceRight(days, cause)).times, fit.cinc[0]))


def statsmodels_log_rank(rows, _):
    from statsmodels.duration.survfunc import survdiff

    return lambda: (survdiff(rows.days, rows.event, rows.treated)[:1],)


def pandas_describe(rows, names):
    def work():
        for by in ("treated", "site"):
            rows.groupby(by)[names].agg(["count", "mean", "std"])
        for _, part in [*rows.groupby("treated"), (None, rows)]:
            part[names].quantile([0.25, 0.5, 0.75])
        return (rows[names].agg(["mean", "std"]).to_numpy().ravel(),)

    return work


def pandas_check(rows, _):
    def work():
        rows.groupby("site").agg(["count", "mean", "std", "nunique"])
        return ([len(rows)],)

    return work


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    peer, path, *covariates = sys.argv[1:]
    unused = {name for name in pd.read_csv(path, nrows=0) if re.fullmatch(r"[xc]\d+", name)} - {*covariates}
    columns = [name for name in pd.read_csv(path, nrows=0) if name not in unused]
    answer = globals()[peer](pd.read_csv(path, engine="pyarrow", usecols=columns), covariates)()
    print(json.dumps([np.asarray(each).tolist() for each in answer]))
