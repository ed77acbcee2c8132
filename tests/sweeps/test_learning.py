import jax
import numpy as np
import pytest

import jaxdelay as jd
from benchmarks import baseline, discretised

PLANT, Q, R, INITIAL = jd.examples.cutting()
TS, SIZES, NOISE = np.arange(2000) / 100, [4, 2], [0.0, 0.1]
# These logs are not disturbed, and leaving out the instruments halves the compilation.
COMMON = {"delayed_input": False, "safeguards": jd.Safeguards(instruments=False)}
OPTIONS = {"paired": COMMON, "paper": COMMON | {"method": "paper", "initial": INITIAL}}


def probed(seed, **options):
    return jd.simulate(PLANT, TS, np.zeros(2), controller=INITIAL, u=jd.multisine(seed), **options)


@pytest.fixture(scope="module")
def log():
    return jax.device_get(probed(0))


def swept(log, method="paired", **changes):
    grid = {"basis_sizes": SIZES, "noise": NOISE, "seeds": 3, "plant": PLANT if method == "paired" else None}
    return jd.sweep_learning(log, 1.3, Q, R, **(grid | OPTIONS[method] | changes))


def single(log, method, size, noise, seed):
    xs = log.xs + noise * jax.random.normal(jax.random.fold_in(jax.random.key(seed), 0), log.xs.shape)
    return jd.learn(
        jd.Trajectory(TS, xs, log.us, log.hold), 1.3, Q, R, basis_size=size, **OPTIONS[method]
    ).controller


@pytest.mark.parametrize("method", OPTIONS)
@pytest.mark.slow
def test_a_padded_cell_equals_the_single_call(log, method):
    result, law = swept(log, method), single(log, method, size=2, noise=0.1, seed=2)
    assert result.ok.all() and list(result.axes) == ["basis_size", "noise", "seed"]
    assert result.values["K0"].shape == (2, 2, 3, 1, 2)
    np.testing.assert_allclose(result.values["K0"][1, 1, 2], law.K0, rtol=1e-7)
    padded = np.pad(law.K1.weights, ((0, 2), (0, 0), (0, 0)))
    np.testing.assert_allclose(result.values["K1"][1, 1, 2], padded, rtol=1e-6, atol=1e-7)


def test_the_excess_is_that_on_the_true_plant_and_falls_with_the_size(log):
    values = swept(log).values
    expected = jd.excess(PLANT, single(log, "paired", size=2, noise=0.1, seed=2), Q, R)
    np.testing.assert_allclose([values[name][1, 1, 2] for name in ("kick", "constant")], expected, rtol=1e-4)
    assert values["excess"][0, 0, 0] < 1e-6 < values["excess"][1, 0, 0]


def test_a_seed_gives_the_same_bits_however_the_work_is_cut(log):
    whole, cut = swept(log).outputs, swept(log, seeds=2, batch_size=1).outputs
    for name in whole:
        np.testing.assert_array_equal(whole[name][:, :, :2], cut[name])
    assert len(np.unique(whole["K0"][0, 1, :, 0, 0])) == 3


def test_other_samples_sizes_and_noise_compile_nothing(log, caplog):
    swept(log)
    with jax.log_compiles():
        other = swept(
            jd.Trajectory(TS, 2 * log.xs, 2 * log.us, log.hold), basis_sizes=[3, 4], noise=[0.0, 0.3, 0.4]
        )
    assert other.ok.all() and not [record for record in caplog.records if "Compiling" in record.message]
    np.testing.assert_allclose(other.values["K0"][1, 0, 0], swept(log).values["K0"][0, 0, 0], rtol=1e-7)


def test_a_refused_cell_spoils_no_other(log):
    result = swept(log, noise=[0.1, 1e5])
    assert result.ok[:, 0].all() and not result.ok[:, 1].any() and result.message[0, 1, 0]
    np.testing.assert_array_equal(result.values["K0"][:, 0], swept(log).values["K0"][:, 1])


@pytest.mark.slow
def test_probing_seeds_are_swept_with_simulate_inside(log):
    def experiment(seed):
        design = jd.learn(probed(seed, throw=False), 1.3, Q, R, basis_size=2, throw=False, **COMMON)
        return {"K0": design.controller.K0, "result": design.result}

    result = jd.sweep(experiment, {"seed": range(3)})
    assert result.ok.all() and len(np.unique(result.values["K0"][:, 0, 0])) == 3
    np.testing.assert_allclose(result.values["K0"][0], single(log, "paired", 2, 0.0, 0).K0, rtol=1e-6)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"basis_sizes": []}, "at least one basis size"),
        ({"basis_sizes": [2.5]}, "basis size"),
        ({"noise": [-1]}, "zero or more"),
        ({"noise": [[1, 2, 3]]}, "row of 2"),
        ({"seeds": 10**7}, "seeds"),
        ({"basis_size": 3}, "no option 'basis_size'"),
        ({"rule": "romberg"}, "rule must be"),
        ({"plant": jd.examples.platoon().plant}, "4 states"),
    ],
)
def test_bad_arguments_are_refused_with_the_cause(log, changes, cause):
    with pytest.raises(jd.JaxdelayError, match=cause):
        swept(log, **({"plant": None} | changes))


def test_the_numpy_baseline_finds_the_same_gain(log):
    K = baseline.algorithm_1(log, 1.3, Q, R, INITIAL, 4)
    assert jd.excess(PLANT, baseline.controller(K, 1.3, 2), Q, R).kick < 1e-6


def test_discrete_adp_finds_dlqr_when_the_data_suffice():
    F, G = discretised.semi_discretise(jd.examples.turning(1.0, tau=0.3), 0.1)
    rng, z, rows = np.random.default_rng(0), np.zeros(len(F)), []
    for probe in rng.normal(size=(200, 1)):
        rows.append(np.r_[z, u := probe - INITIAL @ z[:2]])
        z = F @ z + G @ u
    zs, us = np.hsplit(np.array(rows), [len(F)])
    K, *_ = discretised.discrete_adp(zs[:, :2], us, 3, Q, R, INITIAL)
    # One input does not reach every z, so the gains are compared on those that it does.
    np.testing.assert_allclose(zs @ K.T, zs @ discretised.dlqr(F, G, Q, R).T, atol=1e-5)
