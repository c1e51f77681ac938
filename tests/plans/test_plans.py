import jax
import numpy as np
import pytest
from scipy import stats
from sklearn import model_selection

import jaxrisk
from jaxrisk import plans
from jaxrisk.plans._plan import Splitter
from jaxrisk.plans._random import below
from tests.helpers import KEY


def splits(plan, n, key=KEY):
    return map(np.asarray, plan.splits(key, n))


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (plans.KFold(5, shuffle=False), model_selection.KFold(5)),
        (plans.KFold(4, shuffle=False, strata=np.arange(23) % 3), model_selection.StratifiedKFold(4)),
        (plans.LeaveOneOut(), model_selection.LeaveOneOut()),
        (plans.TimeSeries(3, gap=2, window=7), model_selection.TimeSeriesSplit(3, gap=2, max_train_size=7)),
    ],
)
def test_fixed_splits_are_scikit_learns(ours, theirs):
    labels = np.arange(23) % 3
    train, test = splits(ours, 23)
    expected = [(a.tolist(), b.tolist()) for a, b in theirs.split(labels, labels)]
    assert [
        (np.flatnonzero(a).tolist(), np.flatnonzero(b).tolist()) for a, b in zip(train, test, strict=True)
    ] == expected
    np.testing.assert_array_equal([train, test], list(splits(plans.Explicit.from_splitter(theirs, labels, labels), 23)))


@pytest.mark.parametrize("seed", range(8))
def test_groups_stay_whole_and_strata_balanced(seed):
    rng = np.random.default_rng(seed)
    groups = rng.permutation(np.r_[np.arange(12), rng.integers(0, 12, 28)])
    strata = rng.integers(0, 3, 12)[groups]
    first = np.unique(groups, return_index=True)[1]
    in_stratum = strata[first, None] == np.arange(3)
    options, key = {"groups": groups, "strata": strata}, jax.random.key(seed)
    folds, drawn, held = (
        list(splits(plan, 40, key))
        for plan in (plans.KFold(3, 2, **options), plans.Bootstrap(6, **options), plans.MonteCarlo(6, 0.3, **options))
    )
    for train, test in (folds, drawn, held):
        np.testing.assert_array_equal(train, train[:, first][:, groups])
        np.testing.assert_array_equal(test, train == 0)
    assert (folds[1].reshape(2, 3, 40).sum(axis=1) == 1).all()
    assert np.ptp(folds[1][:, first] @ in_stratum, axis=0).max() <= 1
    assert (drawn[0][:, first] @ in_stratum == in_stratum.sum(axis=0)).all()
    assert (held[1][:, first].sum(axis=1) == 4).all()
    assert np.abs(held[1][:, first] @ in_stratum - in_stratum.sum(axis=0) / 3).max() < 1


def test_every_subset_is_equally_likely():
    _, test = splits(plans.MonteCarlo(70_000, test=3), 7)
    counts = np.unique(test @ 2 ** np.arange(7), return_counts=True)[1]
    assert len(counts) == 35
    assert stats.chisquare(counts).pvalue > 0.001


def test_stratified_hold_out_gives_every_row_the_same_chance():
    _, test = splits(plans.MonteCarlo(20_000, test=3, strata=[0] * 5 + [1] * 4 + [2]), 10)
    np.testing.assert_allclose(test.mean(axis=0), 0.3, atol=0.012)


def test_bootstrap_counts_are_multinomial_and_replicates_independent():
    train, _ = splits(plans.Bootstrap(50_000), 30)
    observed = np.bincount(np.minimum(train[:, 7], 4).astype(int))
    expected = np.r_[stats.binom.pmf(range(4), 30, 1 / 30), stats.binom.sf(3, 30, 1 / 30)] * 50_000
    assert stats.chisquare(observed, expected).pvalue > 0.001
    np.testing.assert_allclose(np.cov(train.T), np.eye(30) - 1 / 30, atol=0.03)
    assert np.abs((train[1:] - 1).T @ (train[:-1] - 1) / 50_000).max() < 0.025
    np.testing.assert_array_equal(train[:5], next(splits(plans.Bootstrap(5), 30)))


def test_indices_are_exact_for_any_size():
    rng = np.random.default_rng(0)
    words, sizes = rng.integers(0, 2**32, 1000, np.uint32), rng.integers(1, 2**31, 1000, np.int32)
    np.testing.assert_array_equal(jax.jit(below)(words, sizes), words.astype(np.uint64) * sizes.astype(np.uint64) >> 32)


def test_blocks_are_runs_and_cover_rows_evenly():
    train, _ = splits(plans.BlockBootstrap(20_000, length=5), 10)
    np.testing.assert_allclose(train.mean(axis=0), 1, atol=0.02)
    assert (train[:, :5] + train[:, 5:] == 2).all()  # A circular run of 5 holds one of each opposite pair.


def test_stratified_folds_change_with_the_key():
    plan = plans.KFold(5, strata=[0] * 5 + [1] * 5)
    pairings = {frozenset(map(tuple, list(splits(plan, 10, jax.random.key(k)))[1])) for k in range(10)}
    assert len(pairings) > 5


def test_one_group_a_fold_and_one_of_each_stratum():
    _, test = splits(plans.KFold(5, groups=np.arange(10) // 2), 10)
    assert (test.sum(axis=1) == 2).all()
    groups = np.arange(16) // 2
    _, test = splits(plans.KFold(4, repeats=30, groups=groups, strata=groups % 2), 16)
    assert (test @ (groups % 2) == 2).all() and (test.sum(axis=1) == 4).all()


def test_ids_of_any_type_and_traced_ids_agree():
    codes = np.array([0, 1, 2, 0, 1, 2])
    expected = plans.KFold(3, groups=codes).splits(KEY, 6)
    for ids in (np.array([1, 2**32 + 1, 2**33 + 1])[codes], np.array(list("abc"))[codes].tolist()):
        np.testing.assert_array_equal(plans.KFold(3, groups=ids).splits(KEY, 6), expected)
    np.testing.assert_array_equal(jax.jit(lambda g: plans.KFold(3, groups=g).splits(KEY, 6))(codes * 7 - 3), expected)


def test_test_sizes_round_up_exactly():
    assert [list(splits(plans.HoldOut(share), 100))[1].sum() for share in (0.07, 0.071)] == [7, 8]


@pytest.mark.parametrize(
    "plan",
    [plans.KFold(3, strata=np.arange(20) % 2), plans.Bootstrap(3), plans.BlockBootstrap(3, 2), plans.TimeSeries(3)],
)
def test_an_inner_plan_splits_the_active_rows_as_if_they_were_all(plan):
    active = np.random.default_rng(0).permutation(20) < 13
    inner = jax.jit(lambda: jax.vmap(Splitter.of(plan, jax.random.split(KEY, 4)[0], 20, active))(np.arange(3)))()
    alone = plans.KFold(3, strata=plan.strata[active]) if isinstance(plan, plans.KFold) else plan
    np.testing.assert_array_equal(np.asarray(inner)[..., active], alone.splits(KEY, 13))
    assert not np.asarray(inner)[..., ~active].any()


def test_resample_sees_the_splits_and_x64_does_not_change_them():
    plan = plans.MonteCarlo(5, 0.3, strata=np.arange(12) % 2)
    expected = plan.splits(KEY, 12)
    with jax.enable_x64():
        np.testing.assert_array_equal(jaxrisk.resample(KEY, lambda key, split: split, 12, plan=plan), expected)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: plans.KFold(5, groups=[0, 0, 1, 1, 2, 2]), "5 folds.* 3 groups"),
        (lambda: plans.KFold(7), "7 folds.* 6 rows"),
        (lambda: plans.KFold(1), "folds must be"),
        (lambda: plans.KFold(2, 2, shuffle=False), "repeats"),
        (lambda: plans.KFold(2, strata=[0, 1]), "strata has 2 entries"),
        (lambda: plans.KFold(2, groups=[0, 1, None, 1, 2, 2]), r"groups\[2\] is missing"),
        (lambda: plans.HoldOut(0.99), "left to train"),
        (lambda: plans.HoldOut(1.5), "between 0 and 1"),
        (lambda: plans.Bootstrap(2.5), "whole number"),
        (lambda: plans.BlockBootstrap(2, 6), "length=6"),
        (lambda: plans.TimeSeries(2, gap=2), "gap of 2"),
        (lambda: plans.Explicit.from_indices([[0, 6]]), "reach 6"),
        (lambda: plans.Explicit.from_indices([[0, -1]]), "count up from 0"),
        (lambda: plans.Explicit.from_indices([[True, False]]), "mask"),
        (lambda: plans.Explicit.from_indices([[0]], [[1], [2]]), "1 replicates but test has 2"),
    ],
)
def test_bad_plans_are_refused(make, message):
    with pytest.raises(ValueError, match=message):
        make().splits(KEY, 6)


def test_the_periods_of_a_panel_are_split_as_scikit_learn_splits_rows():
    periods = np.random.default_rng(0).integers(14, size=90)
    splits = plans.TimeSeries(3, gap=1, window=5, groups=np.datetime64("2020-01") + periods).splits(KEY, 90)
    theirs = model_selection.TimeSeriesSplit(3, gap=1, max_train_size=5).split(np.arange(14))
    np.testing.assert_array_equal(
        np.stack(splits, axis=1), [[np.isin(periods, part) for part in fold] for fold in theirs]
    )
    with pytest.raises(ValueError, match="numbers, dates or an ordered"):
        plans.TimeSeries(2, groups=["Jan", "Feb", "Mar"])
