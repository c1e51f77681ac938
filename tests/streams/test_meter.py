import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.special
import scipy.stats
import statsmodels.api as sm
from jax import lax
from numpy.testing import assert_allclose
from sklearn import metrics

import jaxrisk
from jaxrisk import Meter, RiskWarning, losses
from tests.helpers import near

RANKS = {"auc": losses.auc, "average_precision": losses.average_precision}
OF_CLASSES = {
    name: getattr(losses, name)
    for name in ["zero_one", "log_loss", "brier", "f1", "balanced_accuracy", "precision", "recall", "mcc"]
} | RANKS
OF_VALUES = {"squared": losses.squared, "huber": losses.huber(0.5), "rmse": losses.rmse, "r2": losses.r2}


def classified(n, classes=2, seed=0):
    rng = np.random.default_rng(seed)
    y = rng.integers(classes, size=n)
    return (rng.normal(size=(n, classes)) + np.eye(classes)[y]).astype(np.float32), y


def streamed(meter, size, *columns, **options):
    for first in range(0, len(columns[0]), size):
        rows = slice(first, first + size)
        meter = meter.update(*(c[rows] for c in columns), **{name: value[rows] for name, value in options.items()})
    return meter


def risks(results):
    return np.array([result.risk for result in results.values()])


def by_sklearn(logits, y, weight=None):
    chances, said, classes = scipy.special.softmax(logits.astype(float), 1), logits.argmax(1), logits.shape[1]
    each = {"average": "binary" if classes == 2 else "macro", "sample_weight": weight}
    marks, scores = (y, chances[:, 1]) if classes == 2 else (np.eye(classes)[y], chances)
    return [
        metrics.zero_one_loss(y, said, sample_weight=weight),
        metrics.log_loss(y, chances, sample_weight=weight),
        metrics.brier_score_loss(y, scores, sample_weight=weight),
        metrics.f1_score(y, said, **each),
        metrics.balanced_accuracy_score(y, said, sample_weight=weight),
        metrics.precision_score(y, said, **each),
        metrics.recall_score(y, said, **each),
        metrics.matthews_corrcoef(y, said, sample_weight=weight),
        metrics.roc_auc_score(marks, scores, sample_weight=weight),
        metrics.average_precision_score(marks, scores, sample_weight=weight),
    ]


@pytest.mark.parametrize("classes", [2, 3])
def test_measures_of_classes_are_scikit_learns_on_the_whole(classes):
    logits, y = classified(3000, classes)
    weight = np.random.default_rng(1).exponential(size=3000) * (np.arange(3000) % 7 > 0)
    expected = by_sklearn(logits, y, weight)
    logits[weight == 0] = np.nan
    for given in (logits, scipy.special.softmax(logits, 1)):
        found = streamed(Meter(OF_CLASSES, classes=classes), 1500, given, y, weight=weight).result()
        assert_allclose(risks(found)[:-2], expected[:-2], rtol=1e-5)
        assert_allclose(risks(found)[-2:], expected[-2:], atol=3e-4)


@pytest.mark.parametrize("offset", [0, 1e4])
@pytest.mark.slow
def test_measures_of_values_are_scikit_learns_even_far_from_zero(offset):
    y = (np.sort(np.random.default_rng(0).normal(size=2000)) + offset).astype(np.float32)
    prediction = y + np.random.default_rng(1).normal(size=2000).astype(np.float32) / 2
    halves = [streamed(Meter(OF_VALUES), 100, prediction[rows], y[rows]) for rows in (slice(500), slice(500, None))]
    y, prediction = y.astype(float), prediction.astype(float)
    squared = metrics.mean_squared_error(y, prediction)
    expected = [squared, scipy.special.huber(0.5, y - prediction).mean(), squared**0.5, metrics.r2_score(y, prediction)]
    assert_allclose(risks(Meter(OF_VALUES).merge(halves[0]).merge(halves[1]).result()), expected, rtol=1e-5)
    added = jax.tree.map(jnp.add, *halves)
    if offset:
        with pytest.warns(RiskWarning, match="Subtract an offset"):
            assert np.isnan(added.result()["r2"].risk)
    else:
        assert_allclose(risks(added.result()), expected, rtol=1e-5)


@pytest.mark.slow
def test_a_few_rows_get_the_interval_of_assess():
    logits, y = classified(30)
    found = streamed(Meter(OF_CLASSES, classes=2), 10, logits, y).result()
    for name, whole in jaxrisk.assess(logits, y, loss=OF_CLASSES).items():
        assert_allclose([found[name].risk, *found[name].interval()], [whole.risk, *whole.interval()], atol=2e-3)
        assert found[name].units == 30


def test_the_error_rate_has_the_exact_interval_however_many_rows():
    logits, y = classified(5000)
    exact = scipy.stats.binomtest(int(np.sum(logits.argmax(1) != y)), 5000).proportion_ci()
    assert_allclose(Meter(losses.zero_one).update(logits, y).result().interval(), exact, rtol=1e-5)


@pytest.mark.parametrize("ids", [lambda g: g, lambda g: g << 40, lambda g: np.char.add("site ", g.astype(str))])
def test_groups_may_span_batches(ids):
    rng = np.random.default_rng(0)
    groups = rng.integers(3000, size=30_000)
    residual = rng.normal(size=3000)[groups] + rng.normal(size=30_000) / 3
    found = streamed(Meter(losses.absolute), 10_000, residual, 0 * residual, groups=ids(groups)).result()
    clustered = sm.OLS(np.abs(residual), np.ones(30_000)).fit(cov_type="cluster", cov_kwds={"groups": groups})
    assert found.standard_error == near(clustered.bse[0], rel=0.07)


@pytest.mark.slow
def test_intervals_cover_with_rows_and_with_groups():
    """Each of 300 streams has 200 groups of 5 rows, which share most of their noise."""
    rng = np.random.default_rng(0)
    y = np.repeat(rng.integers(2, size=(300, 200)), 5, axis=1)
    score = y + 0.8 * np.repeat(rng.normal(size=(300, 200)), 5, axis=1) + 0.6 * rng.normal(size=y.shape) - 0.5
    truth = {"auc": scipy.stats.norm.cdf(0.5**0.5), "zero_one": scipy.stats.norm.cdf(-0.5)}
    truth["recall"] = 1 - truth["zero_one"]
    meter = Meter({name: getattr(losses, name) for name in truth}, kind="logits")

    def limits(data):
        results = meter.update(*data, groups=jnp.arange(1000) // 5 + 999).result()
        return {name: result.interval() for name, result in results.items()}

    for name, (low, high) in lax.map(limits, (score, y)).items():
        assert 0.92 <= np.mean((low < truth[name]) & (truth[name] < high)) <= 0.985, name


def awkward_scores():
    rng = np.random.default_rng(0)
    y = rng.random(4000) < 0.2
    z = rng.normal(size=4000) + y
    yield from [z, z.round(), z.round(1) - 7, z * 1e-3, z * 300, z / 5 - 7, np.exp(z), z * (z > 1), 0 * z]
    yield from [scipy.special.expit(z / 1e3), scipy.special.expit(3 * z + 6), rng.normal(size=4000), z + 9 * y]
    yield from [5000.0 + 1000 * y, z.round(1) * 1e4, z / 30 - 1]


@pytest.mark.slow
def test_ranks_are_within_a_thousandth_on_awkward_scores():
    y = np.random.default_rng(0).random(4000) < 0.2
    for case, score in enumerate(awkward_scores()):
        for n in (25, 4000):
            score, weight = score.astype(np.float32), np.arange(4000) < n
            expected = [f(y[:n], score[:n]) for f in (metrics.roc_auc_score, metrics.average_precision_score)]
            found = jax.jit(Meter.result)(Meter(RANKS).update(score, y, weight=weight))
            assert_allclose(risks(found), expected, atol=1e-3, err_msg=f"case {case}, {n} rows")


def test_tiny_scores_of_both_signs_are_not_probabilities_rounded_below_zero():
    logits, y = classified(4000)
    score = 1e-7 * logits[:, 1]
    found = Meter(losses.auc).update(score, y, weight=np.ones(4000)).result()
    assert found.risk == near(metrics.roc_auc_score(y, score), abs=1e-3)


@pytest.mark.parametrize("move", [lambda z: z / 1e3 - 7, lambda z: z + 300, lambda z: z.round() + 1e6])
def test_scores_that_the_histograms_cannot_resolve_give_no_number(move):
    logits, y = classified(4000)
    with pytest.warns(RiskWarning, match="cannot tell these scores apart"):
        assert np.isnan(risks(Meter(RANKS).update(move(logits[:, 1]), y, weight=np.ones(4000)).result())).all()


@pytest.mark.slow
def test_sums_do_not_drift():
    """A start of 2**30 rows is made by doubling. In plain float32, a batch would then add nothing."""
    y = jnp.arange(64) % 2
    meter = Meter({"loss": lambda p, y: jnp.abs(p), "auc": losses.auc}, kind="values").update(0.1 + 0.0 * y, y)
    meter = lax.fori_loop(0, 24, lambda _, meter: meter.merge(meter), meter)
    found = lax.fori_loop(0, 2**13, lambda _, meter: meter.update(y * 1.0, y), meter)
    share = 2**13 / (2**24 + 2**13)
    results = jax.jit(Meter.result)(found)
    assert results["loss"].risk == near(0.1 + 0.4 * share, rel=3e-7) and results["loss"].units == 2**30 + 2**19
    assert results["auc"].risk == near(0.5 + share - share**2 / 2, rel=3e-7)


@pytest.mark.slow
def test_a_scan_a_vmap_several_devices_and_a_pickle_give_one_answer():
    logits, y = classified(3 * 2 * 1100)
    measures = {"own": lambda p, y: p[:, 0] * y, "f1": losses.f1.using(threshold=0.3), "auc": losses.auc}
    chances = scipy.special.softmax(logits.astype(float), 1)[:, 1]
    expected = [np.mean(logits[:, 0] * y), metrics.f1_score(y, chances >= 0.3), metrics.roc_auc_score(y, chances)]
    batches = logits.reshape(3, 2, -1, 2), y.reshape(3, 2, -1)

    def scanned(meter, batches):
        return lax.scan(lambda meter, batch: (meter.update(*batch), None), meter, batches)[0]

    def on_device(logits, y):
        return lax.psum(Meter(measures).update(logits, y), "rows")

    stack = jax.vmap(scanned, (None, 0))(Meter(measures), batches)
    assert stack.result()["auc"].risk.shape == (3,)
    first, second, third = (jax.tree.map(lambda leaf, k=k: leaf[k], stack) for k in range(3))
    mesh = jax.sharding.Mesh(jax.devices(), ("rows",))
    sharded = jax.device_put((logits, y), jax.NamedSharding(mesh, jax.P("rows")))
    meters = [
        pickle.loads(pickle.dumps(first)).merge(second).merge(third),
        jax.tree.map(lambda leaf: leaf.sum(axis=0), stack),
        jax.jit(jax.shard_map(on_device, mesh=mesh, in_specs=jax.P("rows"), out_specs=jax.P()))(*sharded),
        jax.jit(Meter.update, donate_argnums=0)(Meter(measures), *sharded),
    ]
    for meter in meters:
        assert_allclose(risks(meter.result()), expected, atol=2e-5)
    assert "callback" not in str(jax.make_jaxpr(scanned)(Meter(measures), (batches[0][0], batches[1][0])))


@pytest.mark.internals
def test_a_scan_updates_the_histograms_in_place():
    def run(meter, batches):
        return lax.scan(lambda meter, batch: (meter.update(*batch), None), meter, batches)[0]

    meter = Meter(losses.auc)
    program = jax.jit(run, donate_argnums=0).lower(meter, (np.ones((9, 32, 2), np.float32), np.ones((9, 32), int)))
    size = max(leaf.nbytes for leaf in jax.tree.leaves(meter))
    assert program.compile().memory_analysis().temp_size_in_bytes < size / 10


def test_a_mean_loss_has_its_gradient():
    def risk(shift):
        return Meter(losses.squared).update(jnp.arange(4.0) + shift, jnp.zeros(4)).result().risk

    assert jax.grad(risk)(1.0) == near(5)


def test_labels_are_read_alike_in_every_batch():
    meter = Meter({"recall": losses.recall.using(positive="cat"), "error": losses.zero_one}, classes=("dog", "cat"))
    meter = meter.update(pd.DataFrame({"cat": [0.9, 0.2], "dog": [0.1, 0.8]}), pd.Series(["cat", "cat"]))
    meter = meter.update(["dog", "cat", "cat"], ["dog", "cat", None], weight=[1, 1, 0])
    meter = meter.update(jnp.array([1, 0]), jnp.array([1, 1])).update([[0.0, 1.0]], ["dog"], weight=[0])
    assert_allclose(risks(meter.result()), [3 / 5, 2 / 6])
    assert "positive class 'cat'" in repr(meter.result()["recall"])


@pytest.mark.slow
def test_columns_go_by_their_names_and_probabilities_keep_their_digits():
    y = np.arange(4) % 2
    assert Meter(losses.zero_one).update(pd.DataFrame({"1": y * 1.0, "0": 1.0 - y}), y).result().risk == 0
    values = pd.DataFrame({"a": [1.0, 2.0], "b": [5.0, 9.0]})
    assert jax.jit(Meter.result)(Meter(losses.squared).update(values[["b", "a"]], values)).risk == 0
    chances = np.array([1 - 1e-9, 1 - 1e-10, 0.5, 0.6])
    found = jax.jit(Meter.result)(Meter({"log_loss": losses.log_loss, "auc": losses.auc}).update(chances, y))
    assert_allclose(risks(found), [metrics.log_loss(y, chances), 0.75], rtol=1e-5)
    assert Meter(losses.zero_one, classes=(1, 2)).update(jnp.array([0.1, 0.9]), jnp.array([1, 2])).result().risk == 0


@pytest.mark.slow
def test_neither_a_pattern_in_the_rows_nor_many_small_meters_change_the_error():
    y = np.arange(600) % 2
    score = np.random.default_rng(0).normal(size=600) + y
    measures = {"average_precision": losses.average_precision, "log_loss": losses.log_loss}
    empty = Meter(measures, kind="logits")
    rows = score.reshape(-1, 2), y.reshape(-1, 2)
    merged = lax.scan(lambda meter, batch: (meter.merge(empty.update(*batch)), None), empty, rows)[0]
    for name, whole in jaxrisk.assess(score, y, loss=measures, kind="logits").items():
        for meter in (empty.update(score, y), merged):
            assert meter.result()[name].standard_error == near(whole.standard_error, rel=0.3)


def test_the_whole_stream_settles_what_the_predictions_are():
    logits, y = classified(50)
    odd = np.array([[0.3, 0.7]]), [1]  # Logits that look like probabilities.
    with pytest.raises(ValueError, match='kind="logits"'):
        Meter(losses.log_loss).update(*odd).update(logits, y).result()
    assert np.isnan(jax.jit(Meter.result)(Meter(losses.log_loss).update(*odd).update(logits, y)).risk)
    for kind, last in (("logits", odd[0]), (None, odd[0]), (None, odd[0] + 2)):
        found = Meter(losses.log_loss, kind=kind).update(logits, y).update(last, [1]).result()
        assert found.risk == near(metrics.log_loss([*y, 1], scipy.special.softmax(np.r_[logits, last], 1)), rel=1e-5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Meter(losses.concordance), "cannot take concordance"),
        (lambda: Meter({"mine": losses.Score(lambda p, y, w: w @ p, True)}), "cannot take mine"),
        (lambda: Meter(losses.auc, classes=10_000), "Name one class"),
        (lambda: Meter(losses.squared).result(), r"meter = meter.update"),
        (lambda: Meter(losses.f1).update(*classified(9, 3)), "for 3 classes, but this Meter for 2"),
        (lambda: Meter(losses.f1).update([0.2, 0.9], ["a", "b"]), r"Meter\(classes=\)"),
        (lambda: Meter(losses.log_loss).update([0, 1], [0, 1]), "takes no predicted labels"),
        (lambda: Meter(losses.log_loss).update([0.2, 0.9], [-1, 1]), "no class code"),
        (lambda: Meter(losses.r2).update(np.ones((4, 2)), np.ones((4, 2))), "of one target"),
        (lambda: Meter(losses.squared).update([1.0, 2.0], [1.0]), "has 2 rows, but y"),
        (lambda: Meter(losses.squared).update([1.0, np.nan], [1.0, 2.0]), r"prediction\[1\] is NaN"),
        (lambda: Meter(losses.squared).update([1.0], [1.0], weight=[-1]), "negative"),
        (lambda: Meter(losses.huber(1.0)).merge(Meter(losses.huber(2.0))), "same losses"),
    ],
)
def test_bad_input_is_refused_with_its_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call()
