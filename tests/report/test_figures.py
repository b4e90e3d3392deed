import pytest
from matplotlib.container import BarContainer, ErrorbarContainer

from blackbox_audit.report.comparison_figures import plot_improvements, plot_trade_offs
from blackbox_audit.report.curve_figures import plot_eps_curves, plot_query_curves
from blackbox_audit.report.example_figure import plot_examples
from blackbox_audit.report.series import group_runs
from blackbox_audit.report.sweep_figures import plot_sweeps
from tests.report.runs import build_run


def create_figures(create_plots, runs):
    return {plot.name: plot.figure for plot in create_plots(group_runs(runs))}


def iterate_error_bars(axes):
    """Yield x, y and the ends of the vertical bars for each `errorbar` call."""
    for container in axes.containers:
        if isinstance(container, ErrorbarContainer):
            points, _, bars = container.lines
            error_bar_bounds = [y for segment in bars[-1].get_segments() for _, y in segment]
            yield list(points.get_xdata()), list(points.get_ydata()), error_bar_bounds


def get_robustness_records(run, evaluation_index=0):
    return run.info["evaluations"][evaluation_index]["headlines"]


def test_every_figure_kind_is_saved_as_png_and_pdf(special_names_report):
    png_paths = list(special_names_report.glob("figures/*.png"))
    kinds = {path.name.partition("-")[0] for path in png_paths}
    assert kinds == {"adversaries", "against", "eps", "examples", "improvement", "queries", "robust", "trade"}
    assert all(path.with_suffix(".pdf").read_bytes().startswith(b"%PDF") for path in png_paths)


def test_eps_figure_has_a_curve_per_threat_model_for_the_defense_and_the_baseline():
    run = build_run(adversary="strong", attacks=("transfer", "guided", "white_box"), eps=8 / 255)
    (axes,) = create_figures(plot_eps_curves, [run])["eps-fmnist"].axes
    clean_accuracies = run.table.clean_accuracy.unique()
    expected = [
        (robustness_record, clean_accuracies[index])
        for index in (0, 1)
        for robustness_record in get_robustness_records(run, index)
    ]
    for line, (robustness_record, clean_accuracy) in zip(axes.lines, expected, strict=True):
        assert list(line.get_xdata()) == robustness_record["eps_curve"]["eps"]
        assert list(line.get_ydata() / 100 / clean_accuracy) == pytest.approx(
            robustness_record["eps_curve"]["accuracy"]
        )
    assert [label.get_text() for label in axes.get_xticklabels()] == ["0", "2/255", "4/255", "6/255", "8/255"]


def test_format_1_run_has_no_eps_figure():
    assert not create_figures(plot_eps_curves, [build_run(format_version=1)])


def test_transfer_result_at_noise_level_is_marked_or_omitted():
    run = build_run(attacks=["transfer"], baseline=False, behavior={"success_rates": {"transfer": 0.02, "noise": 0.05}})
    (legend,) = create_figures(plot_eps_curves, [run])["eps-fmnist"].legends
    assert [text.get_text() for text in legend.get_texts()] == ["transfer (noise level)"]
    assert not create_figures(plot_trade_offs, [run])


def test_improvement_figure_shows_equation_1_as_bars_and_the_paired_difference_as_markers():
    run = build_run(attacks=("fgsm", "mim"))
    run.table["improvement"] -= 0.05
    axes = create_figures(plot_improvements, [run])["improvement-fmnist-adaptive100"].axes[0]
    rows = run.table.query("defense == 'buzz2' and attack in ('fgsm', 'mim') and not targeted")
    heights = [container[0].get_height() for container in axes.containers if isinstance(container, BarContainer)]
    ((_, y, error_bar_bounds),) = iterate_error_bars(axes)
    assert heights == pytest.approx(list(100 * rows.improvement))
    assert y == pytest.approx(list(100 * rows.paired_improvement))
    assert error_bar_bounds == pytest.approx(list(100 * rows[["paired_low", "paired_high"]].to_numpy().ravel()))


@pytest.mark.parametrize(("key", "scale"), [("data_fraction", 100), ("eps", 1)])
def test_sweep_plots_robust_accuracy_and_defense_accuracy_against_the_swept_key(key, scale):
    values = [0.0512345678, 0.1, 0.125]
    runs = [build_run(attacks=["mim"], baseline=False, **{key: value}) for value in values]
    figures = create_figures(plot_sweeps, runs[::-1])
    rows = [run.table.iloc[0] for run in runs]
    ((x, y, error_bar_bounds),) = iterate_error_bars(figures[f"against-fmnist-{key}"].axes[0])
    assert x == pytest.approx([scale * value for value in values])
    assert y == pytest.approx([100 * row.defense_accuracy for row in rows])
    assert error_bar_bounds == pytest.approx([100 * bound for row in rows for bound in (row.ci_low, row.ci_high)])

    (_, clean_y, _), (robust_x, robust_y, _) = iterate_error_bars(figures[f"robust-against-fmnist-{key}"].axes[0])
    assert robust_x == x
    assert clean_y == pytest.approx([100 * row.clean_accuracy for row in rows])
    assert robust_y == pytest.approx([100 * get_robustness_records(run)[0]["overall"] for run in runs])


def test_baseline_with_two_results_keeps_the_figure_of_each_attack():
    runs = [build_run(attacks=["mim"], data_fraction=fraction) for fraction in (0.25, 1.0)]
    runs.append(build_run("odds", attacks=["mim"], data_fraction=0.25, baseline_behavior={"clean_accuracy": 0.91}))
    vanilla_axes = create_figures(plot_sweeps, runs)["against-fmnist-data_fraction"].axes[1]
    ((x, y, _),) = iterate_error_bars(vanilla_axes)
    expected = [
        100 * run.table.query("defense == 'vanilla' and attack == 'mim'").defense_accuracy.iloc[0] for run in runs
    ]
    assert (vanilla_axes.get_title(), x) == ("Vanilla", [25, 25, 100])
    assert sorted(y) == pytest.approx(sorted(expected))


@pytest.mark.parametrize("trial_count", [3, 12])
def test_random_search_is_a_scatter_plot_per_key(trial_count):
    runs = []
    for trial_number in range(1, trial_count + 1):
        overrides = {"eps": 0.01 * trial_number, "adversary.jacobian_step": 1 / trial_number}
        runs.append(
            build_run(attacks=["mim"], eps=0.01 * trial_number, jacobian_step=1 / trial_number, overrides=overrides)
        )
    figures = create_figures(plot_sweeps, runs)
    assert set(figures) == {"robust-against-fmnist-eps", "robust-against-fmnist-adversary_jacobian_step"}
    for figure in figures.values():
        clean_point_count, *robust_point_counts = (len(x) for x, _, _ in iterate_error_bars(figure.axes[0]))
        assert clean_point_count == sum(robust_point_counts) == trial_count


def test_trade_off_figure_plots_conditional_robust_accuracy_against_clean_accuracy():
    run = build_run(baseline=False)
    ((x, y, _),) = iterate_error_bars(create_figures(plot_trade_offs, [run])["trade-off-fmnist"].axes[0])
    assert x + y == pytest.approx([100 * run.table.clean_accuracy[0], 100 * get_robustness_records(run)[0]["accuracy"]])


def test_query_figure_plots_each_distinct_curve_once():
    run = build_run(baseline=False, adversary="strong", attacks=("guided", "rays"))
    (axes,) = create_figures(plot_query_curves, [run, run])["queries-fmnist"].axes
    for line, curve in zip(axes.lines, run.info["evaluations"][0]["query_curves"], strict=True):
        assert list(line.get_xdata()) == curve["queries"]
        assert list(line.get_ydata() / 100) == pytest.approx(curve["success"])


def test_example_figure_sets_only_attack_successes_in_bold():
    run = build_run(attacks=["mim"])
    run.examples["buzz2-mim-untargeted"]["answers"][:5] = [0, 9, -1, 3, 8]  # The labels are 0 to 4.
    (axes,) = create_figures(plot_examples, [run])["examples-fmnist"].axes
    assert [text.get_text() for text in axes.texts if text.get_weight() == "bold"] == ["Ankle boot", "Bag"]
