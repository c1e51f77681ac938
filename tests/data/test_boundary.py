"""Data as people hold it gives the clean array's result, or a message that names the cause."""

from decimal import Decimal

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.sparse
from sklearn.model_selection import KFold

import jaxrisk
from jaxrisk import learners, losses, plans
from tests.helpers import KEY

RNG = np.random.default_rng(0)
X = np.column_stack([RNG.integers(0, 9, (24, 3)), RNG.integers(0, 2, 24)]).astype(float)
Y = (X[:, 0] + RNG.normal(size=24) > 4).astype(int)
INDEX = RNG.permutation(24)


def risk(x=X, y=Y, learner=learners.ridge(), loss=losses.squared, key=KEY, **options):
    return float(jaxrisk.cross_validate(key, learner, x, y, loss=loss, **{"plan": plans.KFold(3), **options}).risk)


def frame(**types):
    return pd.DataFrame(X, INDEX, list("abcd")).astype(types)


@pytest.mark.parametrize(
    "x",
    [
        X.tolist(),
        list(X),
        tuple(map(tuple, X)),
        X.astype(np.uint8),
        X.astype(np.float16),
        X.astype(object),
        np.vectorize(Decimal)(X),
        jnp.asarray(X, jnp.bfloat16),
        frame(),
        frame(a="Int64", b="Float32", c="category", d="boolean"),
        pl.DataFrame(X, list("abcd")).cast({"a": pl.Int8, "d": pl.Boolean}),
        X.reshape(24, 2, 2),
        {"first": frame().iloc[:, :3], "second": X[:, 3] > 0},
    ],
    ids=lambda x: type(x).__name__,
)
def test_features_in_any_form(x):
    assert risk(x) == pytest.approx(risk(), rel=1e-5)


@pytest.mark.parametrize(
    "y",
    [
        Y + 1,
        2 * Y - 1,
        Y > 0,
        Y[:, None] * 1.0,
        Y * 2**40,
        np.array(["no", "yes"])[Y].tolist(),
        pd.Series(Y, INDEX, "Int64"),
        pd.Series(Y > 0, INDEX, "boolean"),
        pd.Series(pd.Categorical.from_codes(1 - Y, ["b", "a"])),
        pd.DataFrame({"label": np.array(["no", "yes"])[Y]}),
        pl.Series(np.array(["no", "yes"])[Y]).cast(pl.Categorical),
    ],
    ids=lambda y: type(y).__name__,
)
def test_labels_in_any_form(y):
    first_class = jaxrisk.losses.Score(share_of_first_class, higher_is_better=None)
    assert risk(y=y, learner=learners.constant(2), loss=first_class) == pytest.approx(np.mean(Y == 0))


def share_of_first_class(prediction, y, weight):
    return weight @ (y == 0) / weight.sum()


@pytest.mark.parametrize("y", [Y[:, None], pd.DataFrame({"y": Y}), pl.Series(Y), pd.Series(Y, INDEX, "Float64")])
def test_targets_weights_and_keys_in_any_form(y):
    assert risk(y=y, test_weight=pd.Series(np.full(24, 2)), key=jax.random.PRNGKey(0)) == pytest.approx(risk(), 1e-5)


def test_a_users_learner_gets_numbers_unchanged_and_text_as_codes():
    total = jaxrisk.Learner(lambda key, x, y, weight: weight @ y, lambda model, x: jnp.full(len(x), model))
    assert total.fit(KEY, [0, 0], [5, -1]) == 4
    model = total.fit(KEY, [0, 0, 0], ["b", "a", "b"])
    assert model.value == 2 and model.labels == ("a", "b") and total.predict(model, [0]) == 2


def test_timestamps_give_the_right_answer_or_a_message():
    years, minutes = X.copy(), X.copy()
    years[:, 0], minutes[:, 0] = 1.7e9 + X[:, 0] * 3e7, 1.7e9 + X[:, 0] * 60
    expected = risk(learner=learners.ridge(0))
    assert risk(years, learner=learners.ridge(0)) == pytest.approx(expected, rel=1e-4)
    for x in (minutes, minutes.astype(np.int64), pd.DataFrame(minutes)):
        with pytest.raises(ValueError, match=r"float32 would ruin .*x"):
            risk(x)
    with jax.enable_x64():
        assert float(risk(minutes, learner=learners.ridge(0))) == pytest.approx(float(expected), rel=1e-4)


@pytest.mark.parametrize("seed", range(10))
def test_the_first_bad_place_is_named(seed):
    rng = np.random.default_rng(seed)
    x, (i, j) = X.copy(), rng.integers(0, [23, 4])
    x[i, j] = x[23, 0] = rng.choice([np.nan, np.inf, -np.inf])
    for form in (x, x.tolist(), pd.DataFrame(x), np.ma.masked_invalid(x)):
        with pytest.raises(ValueError, match=rf"x\[{i}, {j}\] is (NaN|infinite|missing)"):
            risk(form)
    with pytest.raises(ValueError, match=rf"test_weight\[{i}\] is negative"):
        risk(test_weight=np.where(np.arange(24) >= i, -1, 1))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"x": X[:20]}, "x has 20 rows but y has 24"),
        ({"x": {"a": X, "b": X[:3]}}, r"x\['b'\] has 3 rows"),
        ({"x": frame().assign(city="Oslo")}, r"x\['city'\]\[0\] is 'Oslo', not a number"),
        ({"x": frame().assign(day=pd.Timestamp("2020-01-01"))}, r"x\['day'\] has type datetime"),
        ({"x": frame(a="Int64").mask(frame() == X[0, 0])}, r"x\['a'\]\[0\] is (missing|NaN)"),
        ({"x": pl.DataFrame({"a": [None] + [1] * 23})}, r"x\['a'\]\[0\] is (missing|NaN)"),
        ({"x": [[1, 2]] * 23 + [[1]]}, "differ in length"),
        ({"x": scipy.sparse.csr_array(X)}, "toarray"),
        ({"x": X[:, :0]}, "at least one row and one column"),
        ({"x": X * 1e60}, "too large for float32"),
        ({"y": None}, "y must have one entry for each row"),
        ({"y": ["a"] * 24}, r"y\[0\] is 'a', not a number"),
        ({"y": ["a", np.nan] * 12, "learner": learners.logistic()}, r"y\[1\] is missing"),
        ({"y": pd.Series([True, pd.NA] * 12, dtype="boolean"), "learner": learners.logistic()}, r"y\[1\] is missing"),
        ({"y": np.arange(24) % 3, "learner": learners.logistic()}, "Pass classes=3"),
        ({"learner": learners.logistic(classes=("a", "b"))}, "not among the labels"),
        ({"learner": learners.logistic()}, "shaped like y"),
        ({"learner": learners.ridge([1.0, 2.0])}, "2 penalties, but x has 4"),
        ({"learner": learners.ridge}, "must be a learner"),
        ({"loss": losses.zero_one}, "logit or a probability"),
        ({"loss": lambda p, y: jnp.mean(p - y)}, "one number for each row"),
        ({"loss": lambda p, y: p - y[:, None]}, r"returned \(24, 24\)"),
        ({"loss": "mse"}, "loss must be"),
        ({"weight": np.zeros(24)}, "Every entry of weight is 0"),
        ({"weight": np.ones(5)}, "weight must be 24 numbers"),
        ({"plan": KFold()}, "from_splitter"),
        ({"key": 0}, "JAX key"),
        ({"keep": ("scores",)}, "keep must be one of"),
        ({"on_failure": "skip"}, "on_failure must be one of"),
        ({"tolerance": 0.1}, "independent replicates"),
        ({"run": 64}, "jaxrisk.Run"),
    ],
)
def test_bad_input_is_refused_with_its_cause(arguments, message):
    with pytest.raises(ValueError, match=message):
        risk(**arguments)
