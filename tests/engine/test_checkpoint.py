import hashlib
import io
import json
import subprocess
import sys
import time
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.stats import loguniform
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import Ridge
from sklearn.preprocessing import FunctionTransformer

import jaxrisk
from jaxrisk import Run, learners, losses, plans, statistics
from tests.helpers import KEY, regression

pytestmark = pytest.mark.internals

X, Y = regression()
OTHER_KEY, MEAN, SGD = jax.random.key(1), learners.constant(), optax.sgd(0.1)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "runs" / "job.ckpt"


def header(path):
    return json.loads(str(np.load(path, allow_pickle=False)["header"]))


def done(path):
    return [loop["done"] for loop in header(path)["loops"]]


def risk(path, count=150, key=KEY, learner=MEAN, y=Y, plan=plans.Bootstrap, loss=losses.squared, **options):
    return jaxrisk.bootstrap_risk(key, learner, X, y, loss=loss, plan=plan(count), run=Run(checkpoint=path), **options)


def assert_same(ours, expected, rtol=2e-5):
    for a, b in zip(jax.tree.leaves(ours), jax.tree.leaves(expected), strict=True):
        assert_allclose(a, b, rtol=rtol, atol=1e-6)


@pytest.fixture
def worked(monkeypatch):
    """The replicates, or steps, that each loop has computed."""
    counts = []
    monkeypatch.setattr("jaxrisk.engine._replicate.progress_bar", lambda *_: nullcontext(counts.append))
    return counts


JOB = """
import contextlib, sys, time, jax, numpy as np, jaxrisk
from jaxrisk.engine import _checkpoint, _replicate
from tests.helpers import KEY, regression
_checkpoint._SECONDS = 0.05
_replicate.progress_bar = lambda *_: contextlib.nullcontext(lambda count: time.sleep(0.1))
plan, run = jaxrisk.plans.Bootstrap(1_000_000), jaxrisk.Run(checkpoint=sys.argv[1])
jaxrisk.bootstrap_risk(KEY, jaxrisk.learners.ridge(), *regression(), loss=jaxrisk.losses.squared, plan=plan, run=run)
"""


@pytest.mark.slow
def test_after_a_kill_the_same_call_gives_the_uninterrupted_result(path, worked):
    process = subprocess.Popen([sys.executable, "-c", JOB, path], cwd=Path(__file__).parents[2])
    try:
        while process.poll() is None and not (path.exists() and done(path)[0] > 100_000):
            time.sleep(0.02)
    finally:
        process.kill()
    assert process.wait() == -9
    (saved,) = done(path)
    resumed = risk(path, 1_000_000, learner=learners.ridge())
    assert 0 < sum(worked) == 1_000_000 - saved < 900_000
    jax.tree.map(assert_array_equal, resumed, risk(None, 1_000_000, learner=learners.ridge()))


def test_a_crash_while_writing_leaves_the_last_checkpoint(path, monkeypatch):
    risk(path)
    before = path.read_bytes()
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("os.fsync", lambda descriptor: 1 / 0)
        risk(path, 300)
    assert path.read_bytes() == before
    assert_same(risk(path, 300), risk(None, 300))
    assert list(path.parent.iterdir()) == [path]


def test_a_finished_run_extends_from_any_count(path, worked):
    for before, count in [(0, 7), (7, 63), (63, 137), (137, 137), (137, 1001)]:
        worked.clear()
        extended = risk(path, count, keep=("predictions", "models"))
        assert sum(worked) == count - before and done(path) == [count]
        assert_same(extended, risk(None, count, keep=("predictions", "models")), rtol=1e-4)


def scaled(factor):
    return jaxrisk.Learner(lambda key, x, y, w: factor * (w @ y) / w.sum(), lambda model, x: jnp.full(len(x), model))


def shrunk(factor):
    return jaxrisk.averaged({"mean": MEAN, "nothing": scaled(0.0)}, weights=jnp.stack([factor, 1 - factor]))


SQUARED = {"x": X, "y": Y, "loss": losses.squared}
CALLS = {
    "cross_validate": lambda n, run: jaxrisk.cross_validate(KEY, MEAN, plan=plans.KFold(3, n), run=run, **SQUARED),
    "learning_curve": lambda n, run: jaxrisk.learning_curve(KEY, MEAN, plan=plans.MonteCarlo(n), run=run, **SQUARED),
    "risk_interval": lambda n, run: jaxrisk.risk_interval(KEY, MEAN, repeats=n, run=run, **SQUARED),
    "compare": lambda n, run: jaxrisk.compare(KEY, MEAN, scaled(0.5), repeats=n, run=run, **SQUARED),
    "select": lambda n, run: (
        jaxrisk.select(
            KEY, jaxrisk.grid(learners.ridge, alpha=[1, 99]), plan=plans.MonteCarlo(n), run=run, **SQUARED
        ).risks
    ),
    "tune": lambda n, run: jaxrisk.tune(KEY, shrunk, 0.5, optimizer=SGD, steps=n, run=run, **SQUARED).history,
    "bootstrap": lambda n, run: jaxrisk.bootstrap(
        KEY, statistics.median, Y, plan=plans.Bootstrap(n), run=run
    ).interval(),
    "integrate": lambda n, run: jaxrisk.integrate(KEY, jnp.square, jax.random.normal, draws=n, run=run),
    "resample": lambda n, run: jax.random.key_data(
        jaxrisk.resample(KEY, lambda key, split: key, 9, plan=plans.Bootstrap(n), run=run)
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("call", CALLS.values(), ids=list(CALLS))
def test_every_method_saves_and_extends(call, path, worked):
    call(101, Run(checkpoint=str(path)))
    saved = sum(done(path))
    worked.clear()
    extended = call(130, Run(checkpoint=path))
    jackknife = len(Y) * (call is CALLS["bootstrap"])
    assert 0 < sum(worked) - jackknife == sum(done(path)) - saved == saved * 29 // 101
    assert_same(extended, call(130, Run()), rtol=1e-4)


def test_a_run_that_was_precise_enough_stays_finished(path, worked):
    first = risk(path, 50_000, tolerance=0.005)
    worked.clear()
    assert 200 < first.used < 50_000 and risk(path, 50_000, tolerance=0.005).used == first.used and not worked
    assert_same(risk(path, 50_000, tolerance=0.003), risk(None, 50_000, tolerance=0.003), rtol=1e-4)


def test_other_settings_of_the_run_may_resume_it(path):
    risk(path)
    run = Run(batch_size=9, devices=jax.devices(), checkpoint=path)
    assert_same(jaxrisk.bootstrap_risk(KEY, MEAN, plan=plans.Bootstrap(200), run=run, **SQUARED), risk(None, 200), 1e-4)


def absolute_power(power):
    return lambda prediction, y: abs(prediction - y) ** power


def offset_by(offsets):
    return jaxrisk.Learner(lambda key, x, y, w: w @ (y + offsets) / w.sum(), lambda model, x: jnp.full(len(x), model))


def network(activation):
    return learners.mlp((2,), activation=activation, epochs=1)


@pytest.mark.parametrize(
    ("first", "second", "cause"),
    [
        ({}, {"key": OTHER_KEY}, "differs in its key"),
        ({}, {"y": np.r_[Y[:-1], 0.0]}, "differs in its data"),
        ({}, {"test_weight": np.arange(40)}, "differs in its weights"),
        ({}, {"key": OTHER_KEY, "learner": learners.knn()}, "differs in its key and learner"),
        ({"learner": learners.ridge(1.0)}, {"learner": learners.ridge(1.001)}, "differs in its learner"),
        ({}, {"loss": losses.absolute}, "differs in its loss"),
        ({}, {"plan": lambda count: plans.Bootstrap(count, strata=Y > 0)}, "differs in its plan"),
        ({}, {"keep": "models"}, "differs in its keep"),
        ({}, {"on_failure": "drop"}, "differs in its on_failure"),
        ({}, {"count": 149}, "holds a count of 150"),
        ({"learner": scaled(1.0)}, {"learner": scaled(1.001)}, "code of a learner, loss"),
        ({"learner": offset_by(np.zeros(40))}, {"learner": offset_by(np.eye(40)[39])}, "code of a learner, loss"),
        ({"loss": absolute_power(1.5)}, {"loss": absolute_power(1.6)}, "code of a learner, loss"),
        ({"loss": losses.huber(1.0)}, {"loss": losses.huber(1.1)}, "differs in its loss"),
        ({"loss": partial(optax.huber_loss, delta=1)}, {"loss": partial(optax.huber_loss, delta=0.1)}, "code of"),
        ({"loss": jnp.add}, {"loss": jnp.multiply}, "code of a learner, loss"),
        ({"learner": network(jax.nn.relu)}, {"learner": network(jax.nn.relu6)}, "differs in its learner"),
    ],
)
def test_another_job_is_refused_by_name(path, first, second, cause):
    risk(path, **first)
    before = path.read_bytes()
    with pytest.raises(ValueError, match=rf"job\.ckpt .*{cause}"):
        risk(path, **second)
    assert path.read_bytes() == before


def quantile(q, run):
    return jaxrisk.bootstrap(KEY, partial(jnp.quantile, q=q), Y, plan=plans.Bootstrap(50), weighted=False, run=run)


def density(family, run):
    return jaxrisk.integrate(KEY, family.pdf, jax.random.normal, draws=50, run=run)


def evaluated(power, run):
    learner = jaxrisk.Learner(MEAN.fit, lambda model, x: model * x[:, 0] ** power)
    return jaxrisk.evaluate(learner, 1.0, X, Y, loss=losses.r2, run=run)


@pytest.mark.parametrize(
    ("call", "first", "second"),
    [(quantile, 0.5, 0.6), (density, jax.scipy.stats.norm, jax.scipy.stats.cauchy), (evaluated, 1, 2)],
)
def test_functions_of_one_name_are_told_apart(path, call, first, second):
    run = Run(checkpoint=path)
    jax.tree.map(assert_array_equal, *(jax.tree.leaves(call(first, run))[:2] for _ in range(2)))
    with pytest.raises(ValueError, match="another job"):
        call(second, run)


def test_a_difference_in_a_later_candidate_leaves_the_file_as_it_was(path):
    def call(count, factor):
        candidates = {"mean": MEAN, "scaled": scaled(factor)}
        return jaxrisk.select(KEY, candidates, plan=plans.MonteCarlo(count), run=Run(checkpoint=path), **SQUARED)

    call(101, 0.5)
    before = path.read_bytes()
    with pytest.raises(ValueError, match="code of a learner"):
        call(130, 0.6)
    assert path.read_bytes() == before


def test_another_method_is_refused(path):
    risk(path)
    with pytest.raises(ValueError, match="a call of bootstrap_risk, not of cross_validate"):
        jaxrisk.cross_validate(KEY, MEAN, plan=plans.Bootstrap(150), run=Run(checkpoint=path), **SQUARED)


def rewritten(path, change):
    arrays, archive = dict(np.load(path)), io.BytesIO()
    np.savez(archive, **arrays | {"header": json.dumps(change(header(path)))})
    path.write_bytes(archive.getvalue() + hashlib.sha256(archive.getvalue()).digest())


def test_a_damaged_or_later_file_is_refused_and_left_alone(path):
    risk(path)
    good = path.read_bytes()
    flipped = [good[:i] + bytes([good[i] ^ 1]) + good[i + 1 :] for i in range(0, len(good), len(good) // 7)]
    for content in [b"", b"year,income\n", good[: len(good) // 2], good + b"\0", *flipped]:
        path.write_bytes(content)
        with pytest.raises(ValueError, match=r"job\.ckpt is damaged"):
            risk(path)
        assert path.read_bytes() == content
    path.write_bytes(good)
    rewritten(path, lambda stored: stored | {"version": 2})
    with pytest.raises(ValueError, match="format version 2"):
        risk(path)


def as_older(path):
    rewritten(path, lambda stored: stored | {"loops": [stored["loops"][0] | {"code": "other", "versions": "older"}]})


def test_after_an_upgrade_users_code_is_checked_by_its_results(path, worked):
    risk(path, learner=scaled(1.0))
    as_older(path)
    before = path.read_bytes()
    with pytest.raises(ValueError, match="come out otherwise"):
        risk(path, 160, learner=scaled(3.0))
    assert path.read_bytes() == before
    worked.clear()
    resumed = risk(path, 160, learner=scaled(1.0))
    assert sum(worked) == 10
    assert_same(resumed, risk(None, 160, learner=scaled(1.0)), rtol=1e-4)


def test_after_an_upgrade_that_changed_the_results_the_run_starts_again(path):
    risk(path)
    job = header(path)["job"]
    path.unlink()
    risk(path, y=2 * Y)  # It stands for a release that got this job wrong.
    rewritten(path, lambda stored: stored | {"job": job})
    as_older(path)
    assert_same(risk(path), risk(None))


def test_a_host_score_is_checked_by_its_results(path):
    def call(power):
        return risk(path, 20, loss=losses.Score(lambda p, y, w: np.mean(abs(p - y) ** power), False, host=True))

    assert_same(call(1), call(1))
    with pytest.raises(ValueError, match="another job"):
        call(2)


class Given(RegressorMixin, BaseEstimator):
    """A mean with a parameter that may be anything. It fails on samples that lack the row `needs`."""

    def __init__(self, setting=None, needs=None):
        self.setting, self.needs = setting, needs

    def fit(self, x, y):
        if self.needs is not None and Y[self.needs] not in y:
            raise ArithmeticError("a row is missing")
        self.mean_ = np.mean(y)
        return self

    def predict(self, x):
        return np.full(len(x), self.mean_)


def hosted(path, estimator, x=X, **options):
    run = Run(checkpoint=path, jobs=1)
    return jaxrisk.cross_validate(KEY, estimator, x, Y, loss=losses.squared, plan=plans.KFold(4), run=run, **options)


def times(factor):
    return FunctionTransformer(lambda x: factor * x)


SETTINGS = {
    "distributions": lambda other: loguniform(1e-3, 1 + other),
    "long masks": lambda other: np.arange(1200) == 600 + other,
    "closures": lambda other: times(2 + other),
    "code": lambda other: (lambda x: x + 1) if other else (lambda x: x - 1),
    "the ninth digit": lambda other: np.array([1 + other * 1e-9]),
    "fitted parts": lambda other: FrozenEstimator(Ridge().fit(X, Y + other)),
}


@pytest.mark.parametrize("setting", SETTINGS.values(), ids=list(SETTINGS))
def test_an_estimator_is_known_by_the_values_of_its_parameters(path, setting, worked):
    hosted(path, Given(setting(0)))
    np.random.random()  # A distribution holds the global generator.
    hosted(path, Given(setting(0)))
    assert sum(worked) == 4
    with pytest.raises(ValueError, match="differs in its learner"):
        hosted(path, Given(setting(1)))


def test_equal_frames_are_one_job_however_they_were_built(path, worked):
    values, words = np.where(X > 1.5, np.nan, X), [f"w{row % 3}" for row in range(40)]
    frame = pd.DataFrame(values, columns=["a", "b", "c"]).assign(word=words)
    by_columns = pd.DataFrame(
        {name: (-(0 - frame[name])).tolist() for name in "abc"} | {"word": np.array(words, object)}
    )
    for same in (frame, by_columns, pd.concat([frame[:7], frame[7:]]), frame.astype({"word": object})):
        hosted(path, Given(), same)
    assert sum(worked) == 4
    for other in (frame.replace("w2", "w3"), frame.rename(columns={"a": "d"}), frame.fillna(0)):
        with pytest.raises(ValueError, match="differs in its rows"):
            hosted(path, Given(), other)


def test_a_finished_run_gives_its_warnings_again(path):
    said = []
    for _ in range(3):
        with pytest.warns(jaxrisk.RiskWarning) as caught:
            hosted(path, Given(needs=0), on_failure="drop")
        said.append([str(warning.message) for warning in caught])
    assert said[0] == said[1] == said[2] and "a row is missing" in " ".join(said[0])


def test_a_second_writer_is_refused_by_name(path, monkeypatch):
    def intrude(count):
        with pytest.raises(ValueError, match=r"job\.ckpt is in use"):
            risk(path)
        refused.append(count)

    refused = []
    monkeypatch.setattr("jaxrisk.engine._replicate.progress_bar", lambda *_: nullcontext(intrude))
    risk(path)
    assert refused and done(path) == [150] and list(path.parent.iterdir()) == [path]


def test_what_cannot_be_saved(path, tmp_path):
    with pytest.raises(ValueError, match="cannot write a checkpoint"):
        jax.jit(lambda y: risk(path, y=y).risk)(Y)
    with pytest.raises(ValueError, match="cannot write a checkpoint"):
        jax.grad(lambda factor: risk(path, learner=scaled(factor)).risk)(1.0)
    with pytest.raises(ValueError, match="is a directory"):
        risk(tmp_path)
    with pytest.raises(ValueError, match="path of a file"):
        Run(checkpoint=True)
    assert not path.exists()


@pytest.mark.slow
def test_a_stored_file_of_version_1_resumes(path, worked):
    """`version_1.ckpt` holds 137 replicates of this call. Once released, it is never recorded again."""
    x = np.arange(60).reshape(30, 2) ** 2 % 17
    learner = learners.pipeline(learners.standardize(), learners.logistic())

    def call(count, checkpoint):
        options = {"loss": {"brier": losses.brier, "auc": losses.auc}, "keep": ("predictions", "models")}
        y, run = np.arange(30) % 2, Run(checkpoint=checkpoint)
        return jaxrisk.bootstrap_risk(KEY, learner, x, y, plan=plans.Bootstrap(count, strata=y), run=run, **options)

    path.parent.mkdir()
    path.write_bytes(Path(__file__).with_name("version_1.ckpt").read_bytes())
    resumed = call(200, path)
    assert sum(worked) == 63
    jax.tree.map(lambda a, b: assert_allclose(a, b, rtol=1e-3, atol=1e-3), resumed, call(200, None))
