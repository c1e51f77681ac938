import subprocess
import sys

import jax
import numpy as np
import pytest
from matplotlib import pyplot
from matplotlib.figure import Figure

import jaxrisk
from jaxrisk import Learner, learners, losses, plans, plot
from jaxrisk._pytree import replace
from jaxrisk.plot._histograms import _edges
from tests.helpers import KEY, regression

X, Y = regression(n=12)
PLAN = plans.Explicit.from_indices([[0, 0, 0, 1, 1, 2], range(4, 12)], [[2, 3], range(4)])
TRICKY = r"$\undefined_$"  # Drawing raises if this is read as mathtext.


def drawn(picture, *args, **options):
    ax = Figure().subplots()
    assert picture(*args, ax=ax, **options) is ax
    ax.figure.draw_without_rendering()
    return ax


def labelled(ax, start):
    return next(thing for text, thing in zip(*ax.get_legend_handles_labels()[::-1], strict=True) if start in text)


def texts(labels):
    return [label.get_text() for label in labels]


def test_importing_jaxrisk_leaves_matplotlib_alone():
    code = "import sys, jaxrisk; assert not {'matplotlib', 'jaxrisk.plot'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_without_an_axes_a_figure_is_made():
    pyplot.switch_backend("Agg")
    ax = plot.estimators({"a": 1})
    assert ax.figure is pyplot.gcf()
    pyplot.close(ax.figure)


def test_each_cell_of_the_splits_has_its_legend_colour():
    ax = drawn(plot.splits, PLAN.splits(KEY, 12))
    names = {patch.get_facecolor(): patch.get_label() for patch in ax.get_legend().legend_handles}
    first, second = ([names[tuple(cell)] for cell in line] for line in ax.images[0].get_array().data)
    assert first[:5] == ["train 3+ times", "train twice", "train and test", "test", "unused"]
    assert second == ["test"] * 4 + ["train"] * 8


def test_distribution_shows_the_chosen_entry_with_its_interval():
    result = jaxrisk.bootstrap(KEY, lambda x, w: {"a": w[0], TRICKY: w @ x}, X, plan=plans.Bootstrap(200))
    ax = drawn(plot.distribution, result, entry=1, level=0.8, method="basic")
    span, limits = labelled(ax, "80% basic"), result.interval(0.8, "basic")
    np.testing.assert_allclose(span.get_bbox().intervalx, [end[TRICKY][1] for end in limits], rtol=1e-5)
    assert labelled(ax, "estimate").get_xdata()[0] == pytest.approx(X[:, 1].sum())
    assert ax.containers[0].datavalues.sum() == 200 and ax.get_xlabel().endswith("[1]")
    with pytest.raises(ValueError, match="has 4 numbers"):
        plot.distribution(result)


@pytest.mark.parametrize("seed", range(5))
def test_bins_hold_every_value_and_equally_many_points_of_a_lattice(seed):
    rng = np.random.default_rng(seed)
    lattice = (np.arange(rng.integers(2, 400)) * rng.uniform(0.01, 3)).astype(np.float32)
    assert len(set(np.histogram(lattice, _edges(lattice))[0][:-1])) <= 1
    for values in (lattice, rng.normal(size=10**seed), np.ones(5)):
        assert np.histogram(values, _edges(values))[0].sum() == len(values)


def test_estimators_side_by_side():
    result = jaxrisk.bootstrap_risk(KEY, learners.constant(), X, Y, loss=losses.squared, plan=plans.Bootstrap(20))
    ax = drawn(plot.estimators, result)
    shown = dict(zip(texts(ax.get_yticklabels()), ax.lines[0].get_xdata(), strict=True))
    assert [shown[".632+"], shown["out of bag"], shown["apparent"]] == [result.risk, result.out_of_bag, result.apparent]

    fresh = jaxrisk.evaluate(learners.constant(), result.model, X, Y, loss=losses.squared)
    ax = drawn(plot.estimators, {TRICKY: result, "fresh": fresh, "broken": np.nan}, level=0.5)
    assert texts(ax.get_yticklabels())[0] == TRICKY and "nan" in texts(ax.texts)
    (bar,) = ax.collections
    np.testing.assert_allclose(bar.get_segments()[0], np.c_[list(fresh.interval(0.5)), [1, 1]])
    with pytest.raises(ValueError, match="outside jit and vmap"):
        plot.estimators(jax.tree.map(lambda leaf: np.stack([leaf, leaf]), result))


def guess(value, key, x, y, weight):
    return value


def fill(model, x):
    return model + 0 * x[:, 0]


def selected(candidates):
    return jaxrisk.select(KEY, candidates, X, Y, loss=losses.squared, plan=PLAN)


def guesser(value, sign=1):
    return Learner(jax.tree_util.Partial(guess, np.float32(sign * value)), fill)


def test_selection_goes_along_the_hyperparameter():
    result = selected(jaxrisk.grid(guesser, value=[10.0, 0.1, 1.0], sign=[1, -1]))
    ax = drawn(plot.selection, result)
    x, risks = labelled(ax, "sign=-1" if "sign=1" in result.best else "sign=1").lines[0].get_data()
    other = -1 if "sign=1" in result.best else 1
    assert list(x) == [0.1, 1, 10] and (ax.get_xlabel(), ax.get_xscale()) == ("value", "log")
    assert list(risks) == [result.risks[f"value={value}, sign={other}"] for value in (0.1, 1.0, 10.0)]
    x, risk = labelled(ax, "chosen").get_xydata()[0]
    assert result.best.startswith(f"value={x},") and risk == result.risks[result.best]
    assert labelled(ax, "corrected").get_ydata()[0] == result.risk
    assert drawn(plot.selection, result, against="sign").get_xscale() == "linear"
    with pytest.raises(ValueError, match=r"\['value', 'sign'\]"):
        plot.selection(result, against="alpha")


def test_selection_by_name_marks_failures():
    with pytest.warns(jaxrisk.RiskWarning):
        result = selected(dict(zip([TRICKY, *"abcde"], map(guesser, [0, 9, np.nan, 9, 9, 9]), strict=True)))
    ax = drawn(plot.selection, result)
    assert texts(ax.get_xticklabels()) == [TRICKY, *"abcde"]
    assert labelled(ax, f"chosen: {TRICKY}").get_xdata() == [0] and labelled(ax, "failed").get_xdata() == [2]


def test_learning_curve_runs_from_few_rows_to_many():
    result = jaxrisk.learning_curve(
        KEY, learners.constant(), X, Y, loss=losses.squared, fractions=[1, 0.5], plan=plans.KFold(3)
    )
    ax = drawn(plot.learning_curve, result)
    np.testing.assert_array_equal(labelled(ax, "test").get_data(), [[4, 8], result.risk[::-1]])
    np.testing.assert_array_equal(labelled(ax, "training").get_ydata(), result.train_risk[::-1])

    info = {"epochs": np.array([[5, 5, 1], [3, 0, 0]]), "best_epoch": np.array([[3, 3, 0], [1, 0, 0]])}
    ax = drawn(plot.stopping_epochs, replace(result, replicates=replace(result.replicates, info=info)))
    assert ax.containers[0].datavalues.tolist() == [1, 0, 2, 0, 0]
    with pytest.raises(ValueError, match="early_stopping="):
        plot.stopping_epochs(result)


@pytest.mark.parametrize("name", plot.__all__)
def test_the_wrong_kind_of_result_is_refused(name):
    with pytest.raises(ValueError, match="This picture takes"):
        getattr(plot, name)(PLAN)


def test_training_curves_go_on_past_the_best_epoch():
    train, validation = (
        np.array([[3.0, 2, 1, 0.5], [4, 3, np.nan, np.nan]]),
        np.array([[3.0, 2, 2.5, 3], [4, 5, np.nan, np.nan]]),
    )
    info = {
        "train_loss": train,
        "validation_loss": validation,
        "epochs": np.array([4, 2]),
        "best_epoch": np.array([2, 1]),
    }
    ax = drawn(plot.training, info)
    assert labelled(ax, "validation").get_ydata().tolist() == [3.5, 3.5, 3.75, 4]
    assert np.array(labelled(ax, "best epoch").get_data()).tolist() == [[2, 1], [2, 4]]
    assert [2, 2.5, 3] in [line.get_ydata().tolist() for line in ax.lines if line.get_linestyle() == ":"]
    with pytest.raises(ValueError, match="history=True"):
        plot.training({"epochs": np.ones(2)})
