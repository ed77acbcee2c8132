import dataclasses

import matplotlib.pyplot as plt
import numpy as np
import pytest
import scipy.special

import jaxdelay as jd
from jaxdelay import plots

TS = np.linspace(0, 2, 21)
# Mathtext would fail to parse the first name, and a legend would skip the second.
NAMES = [r"cost in $ and \frac{ in $", "_raw"]
LOG = jd.Trajectory(TS, np.c_[np.sin(TS), TS], np.floor(TS), hold=True, state_names=NAMES)


@pytest.fixture(autouse=True)
def drawn():
    yield
    try:
        for number in plt.get_fignums():
            plt.figure(number).draw_without_rendering()
    finally:
        plt.close("all")


@pytest.fixture(scope="module")
def design():
    plant, Q, R, initial = jd.examples.cutting()
    return jd.lqr(plant, Q, R, initial=initial, basis_size=6)


def entries(ax):
    return [text.get_text().replace(r"\$", "$").strip() for text in ax.get_legend().get_texts()]


def test_responses_draw_every_state_under_its_own_name():
    _, ax = plt.subplots()
    assert plots.responses(LOG, ax) is ax
    np.testing.assert_array_equal([line.get_ydata() for line in ax.lines], LOG.xs.T)
    assert entries(ax) == NAMES


def test_runs_differ_in_dash_and_channels_in_colour():
    ax = plots.responses({"before": LOG, "after": LOG})
    assert [(line.get_color(), line.get_linestyle()) for line in ax.lines[1:3]] == [("C1", "-"), ("C0", "--")]
    assert entries(ax)[3] == "_raw, after"


def test_a_long_log_is_thinned_and_keeps_its_spikes_and_ends():
    xs = np.zeros(1_000_003)
    xs[[123_457, 123_458, -1]] = 3, -2, 1
    ts, drawn = plots.responses(jd.Trajectory(np.arange(len(xs)), xs)).lines[0].get_data()
    assert len(ts) < 100_000 and (ts[0], ts[-1]) == (0, len(xs) - 1)
    assert ts[drawn != 0].tolist() == [123_457, 123_458, 1_000_002]


def test_a_held_input_is_drawn_as_steps():
    t, u = plots.responses(LOG, inputs="u").lines[0].get_data()
    assert not (np.diff(t) * np.diff(u)).any() and u[-1] == 2


def test_fit_gives_the_error_on_the_logs_own_times():
    fine = np.linspace(0, 2, 201)
    ax = plots.fit(LOG, jd.Trajectory(fine, np.c_[np.sin(fine), fine + 0.25]), states="_raw")
    assert entries(ax) == ["_raw", "model, off by 0.25 rms"]


def test_kernels_cover_the_window_and_borrow_the_logs_names(design):
    c = design.controller
    ax = plots.kernels(
        [c, jd.Controller(c.K0, c.K1, state_names=tuple(NAMES))], labels=["optimal", "learned"]
    )
    theta, values = ax.lines[0].get_data()
    assert theta[[0, -1]].tolist() == [-1.3, 0] and entries(ax)[1] == "K1: _raw → u, optimal"
    np.testing.assert_array_equal(values, c.K1(theta)[:, 0, 0])


def test_a_static_gain_says_that_it_has_no_kernels():
    assert "no kernels" in plots.kernels(jd.Controller([[1.0]])).texts[0].get_text()


def test_P2_has_xi_upwards_and_theta_across(design):
    values = plots.P2(design.value).collections[0].get_array()
    assert values[0, -1] == pytest.approx(float(design.value.P2(-1.3, 0.0)[0, 0]))


def test_convergence_shows_gains_costs_or_excess(design):
    distances = plots.convergence(design).lines[0].get_ydata()
    assert len(distances) == len(design.iterates) - 1 and (np.diff(distances) < 0).all()
    costs = np.append(2 + 2 * 0.1 ** np.arange(len(distances)), 2)
    np.testing.assert_array_equal(plots.convergence(design, costs=costs).lines[0].get_ydata(), costs)
    ax = plots.convergence(design, costs=costs, optimum=2, label="$")
    np.testing.assert_allclose(ax.lines[0].get_ydata()[[0, 2, -1]], [1, 0.01, 1e-16])
    assert ax.get_yscale() == "log"


def test_spectra_share_axes():
    ax = plots.spectrum([-3.0], plots.spectrum([-1 + 2j, -1 - 2j], label="open"), label="closed")
    assert ax.lines[0].get_xydata().tolist() == [[-1, 2], [-1, -2]] and entries(ax) == ["open", "closed"]


def chart(gains, delays):
    """The spectral abscissa of x' = -gain x(t - tau), which is stable while gain * tau < pi / 2."""
    abscissa = scipy.special.lambertw(-np.outer(gains, delays)).real / delays
    return jd.SweepResult.of({"gain ($^$)": gains, "tau": delays}, abscissa)


def test_the_charts_boundary_is_the_known_one():
    ax = plots.stability_chart(chart(np.linspace(3, 0.5, 30), np.linspace(0.2, 2, 40)))
    boundary = ax.collections[1].get_paths()[0].vertices
    np.testing.assert_allclose(boundary.prod(axis=1), np.pi / 2, rtol=5e-3)
    assert boundary[:, 0].max() == pytest.approx(3)


def test_a_chart_that_is_stable_throughout_has_no_boundary():
    assert len(plots.stability_chart(chart([0.1, 0.2], np.array([1.0, 2.0]))).collections) == 1


def test_bands_give_the_median_and_mark_failures():
    excess = np.multiply.outer(np.outer([1, 1e-3, 1e-6], [1, 2]), np.arange(1.0, 6))
    excess[2, 1, 3:] = np.inf
    result = jd.SweepResult.of({"N": [1, 2, 3], "noise": [0.0, 0.1], "seed": range(5)}, {"excess": excess})
    ax = plots.bands(result, band=(0, 100))
    np.testing.assert_allclose(
        [line.get_ydata() for line in ax.lines[:2]], [[3, 3e-3, 3e-6], [6, 6e-3, 4e-6]]
    )
    assert ax.collections[0].get_paths()[0].vertices[:, 1].max() == 5 and ax.get_yscale() == "log"
    assert entries(ax) == ["noise = 0", "noise = 0.1", "noise = 0.1, 2 of 15 failed"]
    assert ax.lines[2].get_xdata().tolist() == [3]

    named = dataclasses.replace(result, axes=result.axes | {"noise": np.array(["$low^$", "high"])})
    across = plots.bands(named, value=np.ones(result.shape), x="noise", over="N")
    assert len(across.lines) == 5 and across.get_yscale() == "linear"


@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (lambda design: plots.responses(LOG, states="x9"), "no channel 'x9'.*_raw"),
        (lambda design: plots.responses([LOG], labels=["a", "b"]), "a label for each"),
        (lambda design: plots.fit(LOG, jd.Trajectory(TS, TS)), "2 states and the simulation 1"),
        (lambda design: plots.kernels(design), "design.controller"),
        (lambda design: plots.P2(design.value, entry=(0, 2)), "from 0 to 1"),
        (lambda design: plots.convergence(design, costs=[1.0]), "one per iterate"),
        (lambda design: plots.stability_chart(chart([1.0], np.ones(2))), "two axes"),
        (lambda design: plots.bands(chart([1.0], np.ones(2)), value="cost"), r"one of \['value'\]"),
        (lambda design: plots.bands(chart([1.0], np.ones(2)), x="seed"), "two of the axes"),
    ],
)
def test_bad_input_is_refused(design, draw, message):
    with pytest.raises(jd.JaxdelayError, match=message):
        draw(design)


def test_bode_and_nyquist_draw_the_exact_loop_gain():
    plant, controllers = jd.DelaySystem(-0.25, tau=1, Bd=0.25), {"PI": jd.pid(2, 0.5), "bold": 9}
    gain, phase = plots.bode(plant, controllers)
    omega = gain.lines[0].get_xdata()
    np.testing.assert_allclose(gain.lines[0].get_ydata(), 20 * np.log10(0.5 / omega), atol=1e-9)
    np.testing.assert_allclose(phase.lines[0].get_ydata(), -90 - np.degrees(omega))
    assert omega[0] < 0.05 and omega[-1] > 5 and entries(gain) == ["PI", "bold"]
    ax = plots.nyquist(plant, controllers, omega=omega)
    np.testing.assert_allclose(ax.lines[0].get_xydata() @ [1, 1j], 0.5 * np.exp(-1j * omega) / (1j * omega))
    assert entries(ax) == ["PI, Ms 1.59", "bold, unstable"] and ax.patches[0].radius == pytest.approx(
        1 / 1.59049
    )
    assert plots.bode(plant, omega=[1])[0].lines[0].get_ydata() == pytest.approx(-10 * np.log10(17))


def test_a_comparison_shows_each_controller_after_a_set_point_and_a_load():
    plant = jd.DelaySystem(-0.25, tau=1, Bd=0.25, x_op=20, u_op=50)
    panels = plots.comparison(plant, {"PI": jd.pid(2, 0.5), "gentle": jd.pid(1, 0.25)}, duration=80)
    ends = [[line.get_ydata()[-1] for line in panels[k].lines] for k in (0, 1, 3, 4)]
    np.testing.assert_allclose(ends, np.outer([1, 0, 1, -1], [1, 1]), atol=1e-6)
    # Until the controller's answer has passed the dead time too, the load acts alone.
    ts, y = panels[1].lines[0].get_data()
    np.testing.assert_allclose(y[ts < 2], 1 - np.exp(-np.maximum(ts[ts < 2] - 1, 0) / 4), atol=1e-8)
    assert [panels[5].tables[0][1, k].get_text().get_text() for k in range(2)] == ["Ms", "1.59"]
