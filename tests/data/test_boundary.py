"""Data as people hold it gives the clean array's result, or a message that names the cause."""

from decimal import Decimal

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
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
        frame(a="Int64", b="Float32", d="boolean"),
        pl.DataFrame(X, list("abcd")).cast({"a": pl.Int8, "d": pl.Boolean}),
        pl.LazyFrame(X, list("abcd")),
        pl.DataFrame({"ab": X[:, :2], "cd": X[:, 2:].tolist()}),
        pa.table(dict(zip("abcd", X.astype(np.uint64).T, strict=True))),
        frame(a=int, d=bool).to_records(index=False),
        frame(a=np.uint32, b=np.int8, c=int, d="category"),
        frame(a=int).set_axis(list("aabb"), axis=1),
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
        pd.Categorical.from_codes(Y, ["well", "ill"], ordered=True),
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
    assert risk(y=y, test_weight=pl.Series(np.full(24, 2)), key=jax.random.PRNGKey(0)) == pytest.approx(risk(), 1e-5)


def test_a_seed_is_a_key_and_none_keeps_nothing():
    assert risk(key=0, keep=None) == risk() != risk(key=1)


@pytest.mark.parametrize("make", [learners.logistic, learners.lda, learners.svm, learners.knn, learners.mlp])
@pytest.mark.parametrize("form", [np.array, pd.Series, set, pd.Index, pl.Series])
def test_classes_in_any_form(make, form):
    assert make(classes=form(["b", "a", "c"]))._target.labels == ("a", "b", "c")


def test_levels_that_are_numbers_do_not_enter_as_a_quantity():
    with pytest.raises(ValueError, match="categorical 'c' are numbers"):
        risk(frame(c="category"))


@pytest.mark.parametrize("name", ["y", "weight", "test_weight", "strata", "groups"])
def test_indexes_that_differ_are_refused(name):
    def with_index(index):
        values = {"y": Y, "strata": Y, "groups": np.arange(24) // 2}.get(name, 1.0 + Y)
        given = {name: values if index is None else pd.Series(values, index)}
        return risk(frame(), **({"plan": plans.KFold(3, **given)} if name in ("strata", "groups") else given))

    for index in (np.arange(24), INDEX + 1):
        with pytest.raises(ValueError, match=rf"indexes of x and {name} differ.*{name}.loc\[x.index\].*to_numpy"):
            with_index(index)
    assert with_index(INDEX) == with_index(INDEX * 1.0) == with_index(None)


@pytest.mark.parametrize(
    "ids",
    [
        [2**63 + 1, 2**63 + 2, 5],
        [2**63 + 1, 2**63 + 2, -5],
        [2**100 + 1, 2**100 + 2, 5],
        [Decimal("123456789012345678"), Decimal("123456789012345679"), Decimal(5)],
        pd.Series([Decimal("0.123456789012345678"), Decimal("0.123456789012345679"), Decimal(5)]),
        pd.Series([2**62 + 1, 2**62 + 2, 5], dtype="Int64"),
        pd.DataFrame({"id": [2**100 + 1, 2**100 + 2, 5]}),
        pl.Series([2**100 + 1, 2**100 + 2, 5], dtype=pl.Int128),
        pa.chunked_array([[2**63 + 1, 2**63 + 2, 5]], pa.uint64()),
    ],
    ids=lambda ids: type(ids).__name__,
)
def test_long_ids_stay_apart(ids):
    assert plans.LeaveOneOut(groups=ids).splits(KEY, 3).test.sum(axis=1).tolist() == [1, 1, 1]
    assert len(set(learners.constant(3).fit(KEY, [0, 0, 0], ids).labels)) == 3


def test_ids_that_came_as_floats_are_refused():
    with pytest.raises(ValueError, match="may have merged"):
        plans.KFold(2, groups=np.array([2**63 + 1, 2**63 + 2, 5], float))


@pytest.mark.parametrize(("scale", "message"), [(1 / 24, "far more than k rows"), (300, "nearest row alone")])
def test_knn_refuses_weights_that_are_no_counts(scale, message):
    learner = learners.pipeline(learners.standardize(), learners.knn(3))
    with pytest.raises(ValueError, match=message):
        learner.fit(KEY, X, Y, np.full(24, scale))
    learner.fit(KEY, X, Y, 1 + Y)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: learners.ridge("strong"), "alpha must hold numbers"),
        (lambda: learners.ridge(None), "alpha must be"),
        (lambda: learners.logistic(classes=None), "classes must be"),
        (lambda: learners.svm(kernel=["rbf"]), "kernel must be one of"),
        (lambda: plans.HoldOut("0.2"), "test must lie"),
        (lambda: plans.HoldOut(None), "test must lie"),
        (lambda: plans.Explicit.from_indices(3), "train must be a list"),
        (lambda: plans.Explicit.from_splitter(5, X), "must have a split method"),
        (lambda: losses.pinball([0.1, 0.9]), "q must lie"),
        (lambda: losses.Score("auc", True), "fn must be a function"),
        (lambda: losses.Score(max, "yes"), "higher_is_better must be"),
        (lambda: jaxrisk.Learner(None, max), "fit must be a function"),
        (lambda: jaxrisk.resample(KEY, 3, 9, plan=plans.KFold(3)), "fn must be a function"),
        (lambda: jaxrisk.risk_interval(KEY, learners.ridge(), X, Y, loss=losses.squared, level="95%"), "level must"),
    ],
)
def test_a_wrong_option_is_a_value_error(call, message):
    with pytest.raises(ValueError, match=message):
        call()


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
        ({"y": None}, "y is missing"),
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
        ({"key": "seed"}, "JAX key"),
        ({"keep": 3}, "keep must be one of"),
        ({"weight": np.full(24, 1e60)}, "too large for float32"),
        ({"weight": pd.date_range("2020", periods=24)}, "weight must be 24 numbers"),
        ({"x": frame().assign(b=np.nan)}, r"x\['b'\]\[0\] is NaN"),
        ({"x": frame().assign(day=1.7e9 + np.arange(24.0))}, r"float32 would ruin x\['day'\]"),
        ({"x": pa.table({"a": ["1"] * 24})}, r"x\['a'\]\[0\] is '1', not a number"),
        ({"keep": ("scores",)}, "keep must be one of"),
        ({"on_failure": "skip"}, "on_failure must be one of"),
        ({"tolerance": 0.1}, "independent replicates"),
        ({"run": 64}, "jaxrisk.Run"),
    ],
)
def test_bad_input_is_refused_with_its_cause(arguments, message):
    with pytest.raises(ValueError, match=message):
        risk(**arguments)
