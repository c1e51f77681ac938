"""The same work without jaxrisk. JAX is not imported here, so that worker processes stay light."""

import multiprocessing
import os
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import joblib
import numpy as np
import scipy.special
import scipy.stats
from sklearn.base import clone, is_classifier
from sklearn.metrics import brier_score_loss, log_loss, roc_auc_score
from sklearn.model_selection import KFold, permutation_test_score
from threadpoolctl import threadpool_limits

CORES = os.cpu_count()


def _timed(work, count, seed):
    threadpool_limits(1)
    warnings.simplefilter("ignore")
    start = time.perf_counter()
    value = work(count, np.random.default_rng(seed))
    return time.perf_counter() - start, value


def on_all_cores(works, seconds=2.0):
    """The fastest of `works`, one process a core: its name, seconds a replicate, and its mean answer.

    Each is `work(replicates, rng)`, sized to run for about `seconds`. Starting the processes is not counted, nor
    is a first run, which may import modules.
    """
    found = []
    with ProcessPoolExecutor(CORES, multiprocessing.get_context("spawn")) as pool:

        def run(work, count):
            times, values = zip(*pool.map(partial(_timed, work, count), range(CORES)), strict=True)
            return max(times) / count / CORES, np.mean(values)

        for name, work in works.items():
            run(work, 2)
            count, (each, value) = 2, run(work, 2)
            while each * count * CORES < seconds / 2:
                count = min(max(int(seconds / each / CORES), count + 1), 30 * count)
                each, value = run(work, count)
            found.append((each, name, value))
    each, name, value = min(found)
    return name, each, value


def sklearn_loop(estimator, x, y, replicates, rng):
    """Draw, fit, predict all rows, and keep the sums that .632+ needs. Returns the out-of-bag risk."""
    n, estimator = len(y), clone(estimator)
    total, tested, optimism = np.zeros(n), np.zeros(n), 0.0
    for _ in range(replicates):
        rows = rng.integers(0, n, n)
        prediction = estimator.fit(x[rows], y[rows]).predict(x)
        loss = prediction != y if is_classifier(estimator) else (prediction - y) ** 2
        out = np.bincount(rows, minlength=n) == 0
        total, tested, optimism = total + loss * out, tested + out, optimism + loss.mean() - loss[rows].mean()
    return np.mean(total[tested > 0] / tested[tested > 0])


def sklearn_auc_loop(estimator, x, y, replicates, rng):
    """The same for AUC, which is taken on the drawn rows, on all rows and on the others."""
    n, estimator, found = len(y), clone(estimator), []
    for _ in range(replicates):
        rows = rng.integers(0, n, n)
        score, out = estimator.fit(x[rows], y[rows]).decision_function(x), np.bincount(rows, minlength=n) == 0
        found.append([roc_auc_score(y[part], score[part]) for part in (rows, slice(None), out)])
    return np.mean(found, axis=0)[-1]


def mlxtend_loop(estimator, x, y, replicates, rng):
    """Its .632+ is another quantity, so it is given the cheaper .632."""
    from mlxtend.evaluate import bootstrap_point632_score

    seed = int(rng.integers(2**31))
    return bootstrap_point632_score(estimator, x, y, replicates, method=".632", random_seed=seed).mean()


def numpy_ridge(x, y, replicates, rng, batch=256):
    """Batched by hand in float32: all Gram matrices as one product, then a batched solve."""
    n, y = len(y), y.astype(np.float32)
    design = np.column_stack([np.ones(n), x]).astype(np.float32)
    d = design.shape[1]
    table = (design[:, :, None] * design[:, None]).reshape(n, -1)
    penalty = np.diag(np.arange(d) > 0).astype(np.float32)
    total, tested, optimism = np.zeros(n), np.zeros(n), 0.0
    for first in range(0, replicates, batch):
        size = min(batch, replicates - first)
        slots = rng.integers(0, n, (size, n), np.int32) + n * np.arange(size)[:, None]
        counts = np.bincount(slots.ravel(), minlength=size * n).reshape(size, n).astype(np.float32)
        coef = np.linalg.solve(
            (counts @ table).reshape(size, d, d) + penalty, (counts @ (design * y[:, None]))[..., None]
        )
        loss, out = (coef[..., 0] @ design.T - y) ** 2, counts == 0
        total, tested = total + (loss * out).sum(axis=0), tested + out.sum(axis=0)
        optimism += (loss.sum() - np.vdot(loss, counts)) / n
    return np.mean(total[tested > 0] / tested[tested > 0])


def scipy_bootstrap(statistic, data, replicates, rng):
    options = {"n_resamples": replicates, "method": "percentile", "batch": 50, "rng": rng}
    return scipy.stats.bootstrap((data,), statistic, **options).standard_error


def arch_stationary(length, data, replicates, rng):
    from arch.bootstrap import StationaryBootstrap

    return StationaryBootstrap(length, data, seed=rng).apply(np.mean, replicates).std()


def _replicate(estimator, x, y, loss, rows):
    """Each row's loss under a fit to `rows`."""
    fit = clone(estimator).fit(x.iloc[rows] if hasattr(x, "iloc") else x[rows], y[rows])
    if loss == "log_loss":
        chance = fit.predict_proba(x)[:, 1] if is_classifier(fit) else fit.predict(x)  # glum's model is a regressor.
        return -np.log(np.where(y, chance, 1 - chance).clip(np.finfo(float).eps))
    mean = fit.predict(x)
    return 2 * (scipy.special.xlogy(y, y / mean) - y + mean) if loss == "deviance" else (mean - y) ** 2


def _out_of_bag(samples, losses):
    out = np.array([np.bincount(rows, minlength=len(rows)) == 0 for rows in samples])
    return np.mean((out * losses).sum(axis=0)[out.any(axis=0)] / out.sum(axis=0)[out.any(axis=0)])


def loss_loop(loss, estimator, x, y, replicates, rng):
    """`sklearn_loop` for frames, and for "log_loss", Poisson "deviance" or "squared" loss."""
    samples = rng.integers(0, len(y), (replicates, len(y)))
    return _out_of_bag(samples, [_replicate(estimator, x, y, loss, rows) for rows in samples])


def joblib_loop(loss, estimator, x, y, samples):
    """What a user would write. It too fits all rows once, for the apparent risk."""
    tasks = (joblib.delayed(_replicate)(estimator, x, y, loss, rows) for rows in [*samples, np.arange(len(y))])
    return _out_of_bag(samples, joblib.Parallel(CORES)(tasks)[:-1])


def statsmodels_loop(model, x, y, replicates, rng):
    """Each fit starts from that on all rows. Returns the out-of-bag mean of the linear predictor."""
    from statsmodels.discrete import discrete_model

    kind, design, found = getattr(discrete_model, model), np.c_[np.ones(len(y)), x], []
    start = kind(y, design).fit(disp=0).params
    for rows in rng.integers(0, len(y), (replicates, len(y))):
        coef = kind(y[rows], design[rows]).fit(start, disp=0, skip_hessian=True).params[: design.shape[1]]
        found.append(np.delete(design @ coef, rows).mean())
    return np.mean(found)


def statsmodels_cox(x, y):
    from statsmodels.duration.hazard_regression import PHReg

    return PHReg(y[:, 0], x, y[:, 1]).fit().params


def sksurv_cox(x, y):
    from sksurv.linear_model import CoxPHSurvivalAnalysis
    from sksurv.util import Surv

    return CoxPHSurvivalAnalysis().fit(x, Surv.from_arrays(y[:, 1] > 0, y[:, 0])).coef_


def numpy_cox(x, y):
    """Newton's method, vectorised by hand."""
    order = np.argsort(-y[:, 0])
    x, time, event, coef = x[order], -y[order, 0], y[order, 1], np.zeros(x.shape[1])
    deaths = np.bincount(np.searchsorted(time, time, "right") - 1, event, len(time))
    for _ in range(30):
        hazard = np.exp(x @ coef)
        totals = hazard.cumsum()
        expected, means = hazard * (deaths / totals)[::-1].cumsum()[::-1], (x.T * hazard).cumsum(axis=1) / totals
        coef += (step := np.linalg.solve((x.T * expected) @ x - (means * deaths) @ means.T, (event - expected) @ x))
        if abs(step).max() < 1e-3:
            break
    return coef


def cox_loop(fit, x, y, replicates, rng):
    """Only every tenth fit is scored, by its out-of-bag concordance."""
    samples = rng.integers(0, len(y), (replicates, len(y)))
    coefs, found = [fit(x[rows], y[rows]) for rows in samples], []
    for rows, coef in zip(samples[::-10], coefs[::-10], strict=True):
        out = np.bincount(rows, minlength=len(y)) == 0
        risk, (time, event) = x[out] @ coef, y[out].T
        pairs = (time[event > 0, None] < time) | ((time[event > 0, None] == time) & (event == 0))
        found.append(np.mean((risk[event > 0, None] > risk)[pairs]))
    return np.mean(found)


def _offset_logistic(design, y, offset=0.0):
    coef = np.zeros(design.shape[1])
    for _ in range(30):
        chance = scipy.special.expit(design @ coef + offset)
        coef += (step := np.linalg.solve((design.T * chance * (1 - chance)) @ design, (y - chance) @ design))
        if abs(step).max() < 1e-3:
            break
    return coef[-1]


def _measures(logit, y, by_hand):
    """AUC, Brier score, log loss, and the calibration slope and intercept."""
    chance, ones = scipy.special.expit(logit), np.ones((len(y), 1))
    if by_hand:
        auc = (scipy.stats.rankdata(logit) @ y / y.sum() - (y.sum() + 1) / 2) / (len(y) - y.sum())
        losses = auc, np.mean((chance - y) ** 2), np.mean(np.logaddexp(0, logit) - y * logit)
        return *losses, _offset_logistic(np.c_[ones, logit], y), _offset_logistic(ones, y, logit)
    from statsmodels.discrete.discrete_model import Logit

    losses = roc_auc_score(y, logit), brier_score_loss(y, chance), log_loss(y, chance)
    return (
        *losses,
        Logit(y, np.c_[ones, logit]).fit(disp=0).params[1],
        Logit(y, ones, offset=logit).fit(disp=0).params[0],
    )


def validation_loop(estimator, by_hand, x, y, replicates, rng):
    """The five measures on the drawn rows, on all rows and on the others, but no curves. Returns the out-of-bag AUC."""
    n, estimator, found = len(y), clone(estimator), []
    for _ in range(replicates):
        rows = rng.integers(0, n, n)
        logit, out = estimator.fit(x[rows], y[rows]).decision_function(x), np.bincount(rows, minlength=n) == 0
        found.append([_measures(logit[part], y[part], by_hand) for part in (rows, slice(None), out)])
    return np.mean(found, axis=0)[-1, 0]


def horizon_loop(fit, horizon, x, y, replicates, rng):
    """A Cox model's four measures on the three sets of rows, but no curves. Returns the out-of-bag AUC."""
    from sksurv.linear_model.coxph import BreslowEstimator
    from sksurv.metrics import concordance_index_censored
    from sksurv.nonparametric import CensoringDistributionEstimator
    from sksurv.util import Surv

    n, time, event, found = len(y), y[:, 0], y[:, 1] > 0, []
    label = event & (time <= horizon)
    censoring = CensoringDistributionEstimator().fit(Surv.from_arrays(event, time))
    weight = (label | (time >= horizon)) / censoring.predict_proba(np.minimum(time, horizon))

    def measures(ratio, risk, part):
        concordance = concordance_index_censored(event[part], time[part], ratio[part])[0]
        scored = {"y_true": label[part], "sample_weight": weight[part]}
        slope = fit(ratio[part, None], y[part])[0]
        return (
            concordance,
            slope,
            brier_score_loss(y_proba=risk[part], **scored),
            roc_auc_score(y_score=risk[part], **scored),
        )

    for _ in range(replicates):
        rows = rng.integers(0, n, n)
        ratio, out = x @ fit(x[rows], y[rows]), np.bincount(rows, minlength=n) == 0
        hazard = BreslowEstimator().fit(ratio[rows], event[rows], time[rows]).cum_baseline_hazard_(horizon)
        risk = -np.expm1(-hazard * np.exp(ratio))
        found.append([measures(ratio, risk, part) for part in (rows, slice(None), out)])
    return np.mean(found, axis=0)[-1, -1]


def permutation_loop(estimator, x, y, permutations, rng):
    """Returns the mean score under permutation."""
    seed = int(rng.integers(2**31))
    return permutation_test_score(estimator, x, y, cv=KFold(5), n_permutations=permutations, random_state=seed)[
        1
    ].mean()


def attribution_loop(estimator, x, y, replicates, rng):
    """Keeps the sums for each row's value and memorisation. Returns the mean memorisation."""
    n, estimator = len(y), clone(estimator)
    sums = np.zeros((3, 2, n))
    for _ in range(replicates):
        out = rng.permutation(n) < 0.3 * n
        loss = np.logaddexp(0, (1 - 2 * y) * estimator.fit(x[~out], y[~out]).decision_function(x))
        sums += (
            np.stack([out, ~out])
            * np.stack([1 + 0 * loss, loss, (loss @ out - loss * out) / (out.sum() - out)])[:, None]
        )
    return np.mean(np.subtract(*sums[1] / sums[0]))
