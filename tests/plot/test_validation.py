import numpy as np
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose

import jaxrisk
from jaxrisk import learners, losses, plans, plot
from tests.helpers import KEY, classification, regression
from tests.plot.test_plot import TRICKY, drawn, labelled, texts

X, Y = regression()


@pytest.fixture(scope="module")
def result():
    x, y = classification(100)
    loss = {TRICKY: losses.brier}
    return jaxrisk.validate(KEY, learners.lda(), x, np.where(y, TRICKY, "!"), loss=loss, plan=plans.Bootstrap(20))


def test_the_curves_are_the_results(result):
    curve = result.calibration
    assert_allclose(
        labelled(drawn(plot.calibration, result), "corrected").get_data(), [curve.predicted, curve.corrected]
    )
    assert_allclose(labelled(drawn(plot.net_benefit, result), "treat all").get_ydata(), result.net_benefit.treat_all)
    points = drawn(plot.stability, result.stability).collections[0].get_offsets()
    assert_allclose(points.T, [result.stability.prediction, result.stability.mape])


def test_the_page_has_the_table_and_three_panels(result):
    figure = plot.validation(result, figure=Figure())
    figure.draw_without_rendering()
    cells = [cell.get_text().get_text() for cell in figure.axes[0].tables[0].get_celld().values()]
    assert TRICKY in cells and f"{result[TRICKY].low:.3f} to {result[TRICKY].high:.3f}" in cells
    assert [ax.get_title() for ax in figure.axes[1:]] == ["Calibration", "Net benefit", "Stability"]
    with pytest.raises(ValueError, match="validate"):
        plot.calibration(result.stability)


def test_importances_come_largest_first():
    x = {"a": X[:, 0], TRICKY: X[:, 1], "z": X[:, 2]}
    found = jaxrisk.importance(KEY, learners.ridge(), x, X @ [0, 1, 3], loss=losses.squared)
    ax = drawn(plot.importance, found, most=2)
    assert texts(ax.get_yticklabels()) == ["z", TRICKY]
    assert_allclose(ax.collections[0].get_segments()[0][:, 0], [side["z"] for side in found.interval()])


def test_a_comparison_is_drawn_with_its_interval():
    found = jaxrisk.assess(X[:, 0], Y, loss=losses.absolute, versus=X[:, 1])
    ax = drawn(plot.estimators, found)
    assert_allclose(ax.collections[0].get_segments()[0][:, 0], found.interval())
    assert ax.get_xlabel() == "difference in absolute"


def test_calibration_has_equal_axes_over_all_predictions_with_its_band_and_errors(result):
    ax = drawn(plot.calibration, result)
    assert ax.get_xlim() == ax.get_ylim() and ax.get_aspect() == 1
    assert ax.get_xlim()[0] == 0 and ax.get_xlim()[1] >= result.stability.prediction.max()
    assert {"95% interval", "predictions"} <= set(texts(ax.get_legend().get_texts()))
    gaps = np.abs(result.calibration.corrected - result.calibration.predicted)
    assert ax.texts[0].get_text() == f"Mean error {gaps.mean():#.2g}\nLargest error {gaps.max():#.2g}"
    heights = ax.patches[0].get_data().values
    assert_allclose(heights / heights.sum(), np.histogram(result.stability.prediction, 50)[0] / 100, atol=0.011)


def test_a_second_cohort_has_its_page_and_its_forest_plot():
    x, y = classification(120)
    model, centre = (
        learners.lda().fit(KEY, x, y),
        np.where(np.arange(120) < 1, "one", np.where(x[:, 0] > 0, TRICKY, "b")),
    )
    found = jaxrisk.validate_external(learners.lda(), model, x + np.sin(9 * x), y, loss=losses.auc, by=centre)
    figure = plot.validation(found, figure=Figure())
    figure.draw_without_rendering()
    assert "120 rows, 60 events" in figure.get_suptitle()
    assert "AUC" in [cell.get_text().get_text() for cell in figure.axes[0].tables[0].get_celld().values()]
    ax = drawn(plot.forest, found)
    assert texts(ax.get_yticklabels())[0].startswith(TRICKY) and texts(ax.get_yticklabels())[-1].startswith("All")
    assert_allclose(ax.collections[0].get_segments()[0][:, 0], found.by[TRICKY]["auc"].interval())
    assert "too few to tell" in texts(ax.child_axes[0].get_yticklabels())
