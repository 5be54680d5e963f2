import matplotlib.pyplot as plt
import pytest
from matplotlib.figure import Figure
from support import calibrated

from bayes_avu import metrics, plots
from bayes_avu.plots import line_styles
from bayes_avu.workflow.config.methods import METHODS


@pytest.fixture
def ax():
    return Figure().subplots()


@pytest.mark.parametrize(
    "plot",
    [
        plots.reliability,
        plots.uncertainty_reliability,
        plots.avu_vs_threshold,
        plots.accuracy_vs_confidence,
        plots.risk_coverage,
    ],
)
def test_a_plot_draws_on_the_given_axes_in_its_methods_colour(plot, ax):
    assert plot({"$\\mine$": calibrated(300), "svi": calibrated(300, seed=1)}, ax=ax) is ax
    assert (
        ax.lines[-1].get_color() == line_styles(["svi"])["svi"]["color"] != ax.lines[-2].get_color()
    )
    ax.figure.draw_without_rendering()
    assert [text.get_text() for text in ax.get_legend().get_texts()] == ["$\\mine$", "svi"]
    own = plot(calibrated(30))
    assert len(own.lines[-1].get_xdata())
    plt.close(own.figure)


def test_the_curves_show_the_metrics(ax):
    prediction = calibrated(3000)
    accuracy = metrics.accuracy(prediction)
    assert plots.risk_coverage(prediction, ax=ax).lines[-1].get_xydata()[-1] == pytest.approx(
        [1, 1 - accuracy]
    )
    assert plots.accuracy_vs_confidence(prediction, ax=ax).lines[-1].get_ydata()[
        0
    ] == pytest.approx(accuracy)
    shown = plots.reliability(prediction, bins=4, ax=ax).lines[-1].get_ydata()
    assert shown == pytest.approx(metrics.reliability(prediction, 4).observed.tolist())


def test_boxes_span_the_quartiles(ax):
    plots.shift_boxes({"svi": {1: [0.0, 0.1, 0.2, 0.3, 0.4]}}, ax=ax)
    heights = ax.patches[0].get_path().vertices[:, 1]
    assert (heights.min(), heights.max()) == pytest.approx((0.1, 0.3))


def test_histograms_show_shares(ax):
    plots.uncertainty_histogram(calibrated(50), calibrated(90, spread=1), method="svi", ax=ax)
    assert [patch.get_data().values.sum() for patch in ax.patches] == pytest.approx([1, 1])


def test_histograms_take_a_mapping_of_methods(ax):
    plots.uncertainty_histogram({"svi": calibrated(50), "vanilla": calibrated(50, seed=1)}, ax=ax)
    assert [text.get_text() for text in ax.get_legend().texts] == ["svi, clean", "vanilla, clean"]
    assert ax.patches[0].get_facecolor() != ax.patches[1].get_facecolor()


def test_training_curves_read_csv_rows_and_average_members(ax):
    rows = [{"epoch": "1", "nll": "1"}, {"epoch": "1", "nll": "3"}, {"epoch": "2", "nll": ""}]
    assert plots.training_curves({"ensemble": rows}, column="nll", ax=ax).lines[
        0
    ].get_xydata().tolist() == [[1, 2]]


def test_each_method_has_its_own_colour_and_repeats_differ_in_dashes():
    assert len({style["color"] for style in line_styles(METHODS).values()}) == 12
    first, second = line_styles(["svi (a)", "svi (b)"]).values()
    assert first["color"] == second["color"]
    assert first["linestyle"] != second["linestyle"]
