"""No route calls a loop stable that the log does not show to be, as judged on the true plant."""

import functools
import json
from pathlib import Path

import jax
import numpy as np
import pytest
import scipy.signal
from hypothesis import given
from hypothesis import strategies as st

import jaxdelay as jd
from benchmarks import hazards, safety
from jaxdelay.cli import main
from jaxdelay.data.bands import band_powers
from jaxdelay.linear.evidence import BANDS
from jaxdelay.validation import parasitics
from tests.export.test_files import assert_identical, round_trip
from tests.learning.logs import chatter
from tests.outputs.logs import excess, logged, process

PLANT = process([[(1, (40, 3), 6)]], load=0.3, noise=0.05, hold_time=100, R=1e-6)


@functools.cache
def fit():
    return jd.identify(logged(PLANT, samples=1500))


@pytest.mark.parametrize("design", [jd.lqr, jd.lqg])
def test_a_design_on_a_fit_backs_off_and_says_what_that_costs(design):
    careful, bold = (
        design(plant, 1, PLANT.R) for plant in (fit().plant, fit().plant.replaced(evidence=None))
    )
    assert str(careful.report).startswith("caution") and "probe harder" in str(careful.report)
    assert careful.controller.sample(1.0).is_stable() and np.isfinite(excess(PLANT, careful))
    law = bold.controller.sample(1.0)
    assert not law.is_stable(fit().plant) and (design is jd.lqr or law.decay_rate(fit().plant) > 0)


def test_a_gain_of_the_users_own_is_held_to_the_evidence():
    plant = fit().plant
    limit = float(jd.margins(plant, [[1.0]]).gain_up)
    laws = [jd.Controller([[share * limit]]).sample(0.1) for share in (0.3, 0.95)]
    assert [law.decay_rate(plant) > 0 for law in laws] == [True, True]
    assert [law.is_stable(plant) for law in laws] == [True, False]


@pytest.mark.parametrize("dt", [0.25, 4.0])
def test_sampling_at_another_tick_stays_safe(dt):
    law = jd.lqg(fit(), 1, PLANT.R).controller.sample(dt)
    assert law.is_stable() and law.is_stable(
        jd.DelaySystem([[-1 / 40, 1 / 40], [0, -1 / 3]], tau=6, Bd=[0, 1 / 3], C=[1, 0])
    )


def test_the_evidence_is_saved_and_export_obeys_it(tmp_path, capsys):
    careful = jd.lqg(fit(), 1, PLANT.R).controller
    assert_identical(round_trip(careful, tmp_path), careful)
    bold = jd.Controller([[0.95 * float(jd.margins(fit().plant, [[1.0]]).gain_up)]], plant=fit().plant)
    jd.save(path := tmp_path / "bold.json", bold)
    assert main(["export", str(path), "--dt", "0.1", "--out", str(tmp_path / "law.c")]) != 0
    assert "on the log's evidence" in capsys.readouterr().err and not (tmp_path / "law.c").exists()
    document = json.loads(path.read_text())
    document["evidence"]["parasitics"].pop()
    path.write_text(json.dumps(document))
    with pytest.raises(jd.JaxdelayError, match="damaged"):
        jd.load(path)


def test_a_version_3_file_keeps_its_evidence():
    controller = jd.load(Path(__file__).with_name("controller_v3.json"))
    assert [controller.sample(dt).is_stable() for dt in (0.1, 3.2)] == [True, False]
    assert controller.sample(3.2).decay_rate() > 0


def test_a_changed_plant_loses_the_evidence_and_a_moved_one_keeps_it():
    assert fit().plant.replaced(tau=3).evidence is None
    assert jax.device_put(fit().plant.replaced(u_op=[2])).evidence is not None


def test_cheap_control_of_the_whole_state_is_stable_at_the_logs_tick():
    plant, log = jd.examples.chatter().plant, chatter()
    optimum = jd.lqr(plant, 100, 1e-5, basis_size=8).controller
    assert not optimum.sample(0.005).is_stable()
    design = jd.learn(log, 1.3, 100, 1e-5)
    assert str(design.report).startswith("caution") and design.controller.sample(0.005).is_stable(plant)


def test_a_refusal_names_its_test_and_the_figure():
    result = jd.learn(chatter(), 0.4, 100, 1, basis_size=8, throw=False).result
    assert result.value != result.level and result.message.startswith("Wald's test")
    assert f"{float(result.value):.2g} standard errors, where 4" in result.message


@pytest.mark.parametrize(
    "kind", sorted(set(hazards.LOGS + hazards.LOOPS) | {"hidden lags", "ringing actuator"})
)
def test_a_treacherous_log_gives_a_stable_loop(kind):
    row = safety.judged(safety.learn, hazards.draw(hazards.KINDS.index(kind) + len(hazards.KINDS)))
    assert not (row["unstable"] or row["doubted"]) if row["accepted"] else not row["probed"]


@pytest.mark.parametrize(
    "seed",
    [
        pytest.param(500063, id="a clean log and a gain that is just too high for the tick"),
        pytest.param(500154, id="a held input that the fit reads as continuous"),
        pytest.param(500707, id="a covariance that is singular to rounding"),
        pytest.param(500102, id="a rival whose derivatives overflow"),
    ],
)
@pytest.mark.slow
def test_a_log_at_the_edge_of_a_test_gives_a_stable_loop(seed):
    row = safety.judged(safety.learn, hazards.draw(seed))
    assert row["accepted"] and not row["unstable"] and not row["doubted"]


def test_the_error_bars_cover_a_lag_and_a_load_that_the_log_hardly_shows():
    plant, misses = process([[(1, (50, 2), 8)]], load=0.02, noise=0.03, hold_time=150), []
    for seed in range(16):
        (element,) = jd.identify(logged(plant, seed, 800)).elements
        misses.append(
            [
                (element.gain - 1) / element.errors["gain"],
                (element.dead_time - 8) / element.errors["dead_time"],
            ]
        )
    assert ((np.abs(misses) < 1.96).mean(0) >= 0.75).all() and (np.std(misses, 0) > 0.2).all()


def test_a_coarse_sensor_is_counted_and_not_trusted_beyond_its_step():
    log = logged(process([[(1, (30, 6), 9)]], load=0.01, noise=0.002))
    found = jd.identify(jd.Trajectory(log.ts, np.round(log.xs, 1), log.us))
    assert found.bad_readings.coarse == 1 and "quantisation" in str(found)
    assert found.plant.disturbance.V >= 0.99 * 0.1**2 / 12


@given(st.integers(0, 10**6), st.sampled_from([0.03, 0.06, 0.12]), st.integers(44, 54))
def test_a_resonance_is_either_plain_in_the_log_or_within_the_bound(seed, damping, band):
    """The deviance is found here by simulating the rival behind an integrator, in the time domain."""
    rng, omega = np.random.default_rng(seed), BANDS[band]
    u, noise = rng.uniform(-1, 1, 64).repeat(32), 10 ** rng.uniform(0, 2)
    powers = band_powers(np.diff(u)[None])
    bound = parasitics.bound(powers, powers / (noise * BANDS[:, None]) ** 2)
    rival = [-1, -2 * damping * omega], [1, 2 * damping * omega, omega**2]
    error = scipy.signal.lsim(rival, u, np.arange(len(u)), interp=False)[1]
    deviance = np.linalg.lstsq(np.c_[u, u.cumsum()], error)[1] / noise**2
    assert deviance > parasitics.DETECTED / 3 or bound[band] > 0.45 / damping
