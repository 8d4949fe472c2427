"""A plain second implementation of the estimators, on pooled rows, with a numerical sandwich."""

import numpy as np
import statsmodels.api as sm
from scipy.special import expit, softmax
from scipy.stats import multivariate_normal


class Pooled:
    """Parameters are named blocks. Every model and both means are estimating equations in one stack."""

    def __init__(self, rows, covariates, weights, estimator="aipw", estimand="ate", normalize=True, trim=0.0):
        self.x = sm.add_constant(rows[covariates].to_numpy(float))
        self.w, self.y = rows.treated.to_numpy(float), rows.y.to_numpy(float)
        self.site = np.unique(rows.site, return_inverse=True)[1]
        self.labels = np.eye(self.site.max() + 1)[self.site]
        self.weights, self.estimator, self.estimand, self.normalize = weights, estimator, estimand, normalize
        self.link = expit if set(self.y) == {0, 1} else lambda eta: eta
        self.theta = self.fit_models()
        e = self.propensity(self.theta)
        self.kept = (e >= trim) & (e <= 1 - trim)
        self.theta["ratios"] = np.array([top.sum() / bottom.sum() for top, bottom in self.ratios(self.theta)])
        self.means = self.theta["ratios"].reshape(2, 2).sum(axis=1)
        self.estimate = self.means[1] - self.means[0]

    def fit_models(self):
        x, theta = self.x, {}
        for k, here in enumerate(self.labels.T == 1):
            if 0 < self.w[here].mean() < 1:
                theta["local", k] = sm.Logit(self.w[here], x[here]).fit(disp=0, tol=1e-12).params
            if self.weights == "density":
                theta["share", k] = np.array([here.mean()])
                theta["mean", k] = x[here, 1:].mean(axis=0)
                theta["spread", k] = np.cov(x[here, 1:].T, ddof=0).ravel()
        if self.weights == "membership":
            theta["membership"] = sm.MNLogit(self.site, x).fit(disp=0, tol=1e-12, maxiter=100).params.ravel()
        for arm in (0, 1):
            family = sm.families.Binomial() if self.link is expit else sm.families.Gaussian()
            theta["outcome", arm] = (
                sm.GLM(self.y[self.w == arm], x[self.w == arm], family).fit(tol=1e-13).params
            )
        return theta

    def federation_weights(self, theta):
        if self.weights == "own":
            return self.labels
        if self.weights == "membership":
            logits = self.x @ theta["membership"].reshape(self.x.shape[1], -1)
            return softmax(np.c_[np.zeros(len(logits)), logits], axis=1)
        densities = []
        for k in range(self.labels.shape[1]):
            spread = theta["spread", k].reshape(self.x.shape[1] - 1, -1)
            gaussian = multivariate_normal(theta["mean", k], (spread + spread.T) / 2)
            densities.append(theta["share", k] * gaussian.pdf(self.x[:, 1:]))
        return (densities / np.sum(densities, axis=0)).T

    def propensity(self, theta):
        local = [
            expit(self.x @ theta["local", k])
            if ("local", k) in theta
            else np.full(len(self.w), self.w[here].mean())
            for k, here in enumerate(self.labels.T == 1)
        ]
        return (self.federation_weights(theta) * np.transpose(local)).sum(axis=1)

    def ratios(self, theta):
        e, w = self.propensity(theta), self.w
        tilt, target = {
            "ate": (1, w**0),
            "att": (e, w),
            "atc": (1 - e, 1 - w),
            "overlap": (e * (1 - e), (w - e) ** 2),
        }[self.estimand]
        target = target * self.kept
        for arm, weight in enumerate([(1 - w) * tilt / (1 - e) * self.kept, w * tilt / e * self.kept]):
            mu = self.link(self.x @ theta["outcome", arm]) * (self.estimator != "ipw")
            yield target * mu, target
            yield (
                weight * (self.y - mu) * (self.estimator != "gformula"),
                weight if self.normalize else target,
            )

    def equations(self, theta):
        x, columns = self.x, []
        for key, value in theta.items():
            match key:
                case "local", k:
                    columns.append(x * (self.labels[:, k] * (self.w - expit(x @ value)))[:, None])
                case "share", k:
                    columns.append(self.labels[:, [k]] - value)
                case "mean", k:
                    columns.append(self.labels[:, [k]] * (x[:, 1:] - value))
                case "spread", k:
                    u = x[:, 1:] - theta["mean", k]
                    columns.append(
                        self.labels[:, [k]] * ((u[:, :, None] * u[:, None]).reshape(len(u), -1) - value)
                    )
                case "membership":
                    surprise = (self.labels - self.federation_weights(theta))[:, 1:]
                    columns.append((x[:, :, None] * surprise[:, None]).reshape(len(x), -1))
                case "outcome", arm:
                    columns.append(x * ((self.w == arm) * (self.y - self.link(x @ value)))[:, None])
                case "ratios":
                    pairs = zip(self.ratios(theta), value, strict=True)
                    columns.append(np.transpose([top - ratio * bottom for (top, bottom), ratio in pairs]))
        return np.hstack(columns)

    @property
    def std_error(self):
        flat, edges = np.concatenate([*self.theta.values()]), np.cumsum([*map(len, self.theta.values())])[:-1]

        def total(vector):
            return self.equations(dict(zip(self.theta, np.split(vector, edges), strict=True))).sum(axis=0)

        bread = np.transpose(
            [(total(flat + step) - total(flat - step)) / 2e-6 for step in 1e-6 * np.eye(len(flat))]
        )
        contrast = np.r_[np.zeros(len(flat) - 4), -1, -1, 1, 1]
        return np.linalg.norm(self.equations(self.theta) @ np.linalg.solve(bread.T, contrast))
