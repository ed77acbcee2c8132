"""The load cost of four controllers at equal Ms on random process plants, and `tune_pid` beside brute force.

python -m benchmarks.loops optimum    # tune_pid beside differential evolution
python -m benchmarks.loops table      # Skogestad's rule, the tuned PID, a Smith predictor and lqg

Every loop is judged here, from the plant's transfer function on a fine grid.
"""

import argparse
from typing import NamedTuple

import control
import numpy as np
import pandas as pd
import scipy.optimize

import jaxdelay as jd
from jaxdelay.analysis.frequency import controller_response

MS = 1.6
KINDS = "lag dominant", "balanced", "delay dominant", "inverse response", "underdamped", "integrating"


class Process(NamedTuple):
    """gain (1 - zero s) exp(-delay s) / Π (lag s + 1). Two lags may be complex, and inf is an integrator."""

    kind: str
    gain: float
    lags: np.ndarray
    delay: float
    zero: float = 0.0

    @classmethod
    def random(cls, seed, index):
        rng, kind = np.random.default_rng([seed, index]), KINDS[index % len(KINDS)]

        def between(low, high, size=None):
            return np.exp(rng.uniform(np.log(low), np.log(high), size))

        time, gain = between(0.1, 1000), between(0.1, 10) * rng.choice([-1, 1])
        lags = time * np.append(1, np.sort(between(0.03, 1, rng.integers(4)))[::-1])
        ratio = {"lag dominant": (0.02, 0.2), "balanced": (0.2, 2), "delay dominant": (2, 20)}.get(
            kind, (0.1, 2)
        )
        delay, zero = time * between(*ratio), 0.0
        if kind == "inverse response":
            lags, zero = np.append(time, time * between(0.1, 1)), time * between(0.1, 2)
        if kind == "underdamped":
            lags = time * np.exp(np.array([1j, -1j]) * np.arccos(between(0.1, 0.7)))
        if kind == "integrating":
            lags, gain = np.append(np.inf, lags[1:]), gain / time
        return cls(kind, gain, lags, delay, zero)

    @property
    def polynomials(self):
        denominator = [1.0]
        for lag in self.lags:
            denominator = np.polymul(denominator, [1, 0] if np.isinf(lag) else [lag, 1])
        return self.gain * np.trim_zeros(np.array([-self.zero, 1]), "f"), denominator.real

    @property
    def plant(self):
        return jd.from_control(control.tf(*self.polynomials), self.delay)

    @property
    def time(self):
        return self.delay + self.zero + abs(self.lags[np.isfinite(self.lags)]).sum()

    def frequencies(self, points):
        wide = np.geomspace(1e-3 / self.time, 1e4 / self.delay, points)
        return np.union1d(wide, np.linspace(0, 100 / self.delay, points)[1:])

    def without_delay(self, s):
        return np.divide(*(np.polyval(one, s) for one in self.polynomials))


def pid(s, kp, Ti, Td):
    return kp * (1 + 1 / (Ti * s) + Td * s / (Td * s / 10 + 1))


def is_stable(process, s, difference):
    """Nyquist's criterion on 1 + L, with the poles at the origin moved to the left."""
    loop = difference * (s / (s + 1 / process.time)) ** (1 + np.isinf(process.lags).sum())
    turn = np.angle(loop[..., 1:] * loop[..., :-1].conj()).sum(-1)
    return (loop[..., 0].real > 0) & (abs(turn) < np.pi / 2)


def figures(s, G, difference):
    """The integrated squared error after a unit load step, and Ms."""
    squares = abs(G / (s * difference)) ** 2
    cost = (np.trapezoid(squares, s.imag) + s[0].imag * squares[..., 0]) / np.pi
    return cost, 1 / abs(difference).min(-1)


def judged(process, controller, points=20_000):
    """(cost, Ms) of a controller, which is given as a function of s. They are inf if the loop is unstable."""
    s = 1j * process.frequencies(points)
    G = process.without_delay(s) * np.exp(-s * process.delay)
    difference = 1 + G * controller(s)
    return figures(s, G, difference) if is_stable(process, s, difference) else (np.inf, np.inf)


def response(controller):
    return lambda s: controller_response(controller, s.imag)[:, 0, 0]


def brute_force(process, smith=False):
    """(kp, Ti, Td) of the least cost by differential evolution, alone or inside a Smith predictor."""
    s = 1j * process.frequencies(800)
    prompt, late = process.without_delay(s), np.exp(-s * process.delay)
    unit = np.array(
        [np.sign(process.gain) / abs(process.without_delay(0.5j / process.time)), *[process.time] * 2]
    )

    def score(logarithms):
        L = pid(s, *(np.exp(logarithms) * unit[:, None])[..., None]) * prompt
        closed = 1 + L if smith else 1 + L * late
        cost, Ms = figures(s, prompt * late, closed / (1 + L - L * late) if smith else closed)
        within = np.log(cost) + 100 * np.maximum(np.log(Ms / MS), 0)
        return np.where(is_stable(process, s, closed), within, 1e3 + logarithms[0])

    options = {"vectorized": True, "updating": "deferred", "polish": False, "tol": 0, "atol": 2e-4, "rng": 0}
    found = scipy.optimize.differential_evolution(
        score,
        np.log([(1e-3, 300), (1e-3, 30), (1e-4, 30)]),
        strategy="rand1bin",
        popsize=10,
        recombination=0.9,
        **options,
    )
    return np.exp(found.x) * unit


def skogestad(process, closed_loop_time):
    """(kp, Ti, Td) by the SIMC rule for two lags, to which the half rule reduces the plant."""
    lags, delay = np.append(process.lags, [0, 0]), process.delay + process.zero
    if process.kind == "underdamped":
        Ti = lags[:2].sum().real
        return Ti / (process.gain * (closed_loop_time + delay)), Ti, abs(lags[0]) ** 2 / Ti
    first, second = lags[0], lags[1] + lags[2] / 2
    time = closed_loop_time + delay + lags[2] / 2 + lags[3:].sum()
    kp, Ti = (1 if np.isinf(first) else first) / (process.gain * time), min(first, 4 * time)
    # From the series form to the parallel one.
    return kp * (1 + second / Ti), Ti + second, Ti * second / (Ti + second)


def skogestad_at_bound(process):
    def room(logarithm):
        gains = skogestad(process, process.time * np.exp(logarithm) - process.delay)
        return 1 / judged(process, lambda s: pid(s, *gains), 2000)[1] - 1 / MS

    shortest = np.log(0.3 * process.delay / process.time) if process.kind != "inverse response" else -5
    time = process.time * np.exp(scipy.optimize.brentq(room, shortest, 4, xtol=1e-6))
    return skogestad(process, time - process.delay)


def optimum(process):
    design, best = jd.tune_pid(process.plant, max_sensitivity=MS), brute_force(process)
    gains = design.report.kp, design.report.kp / design.report.ki, design.report.kd / design.report.kp
    (cost, Ms), (least, its_Ms) = (judged(process, lambda s, one=one: pid(s, *one)) for one in (gains, best))
    return {"excess": cost / least - 1, "Ms": Ms, "Ms of brute force": its_Ms}


def compared(process):
    plant, rule = process.plant, skogestad_at_bound(process)
    # The input is cheap at the frequencies that the dead time allows, as it is for the others.
    R = 1e-4 * abs(process.without_delay(1j / (process.delay + process.zero))) ** 2
    controllers = {
        "tuned PID": response(jd.tune_pid(plant, max_sensitivity=MS).controller),
        "Skogestad": lambda s: pid(s, *rule),
        "lqg": response(jd.lqg(plant, 1, R, integral=[0], max_sensitivity=MS).controller),
    }
    if process.kind != "integrating":
        kp, Ti, Td = brute_force(process, smith=True)
        controllers["Smith"] = response(jd.smith_predictor(plant, jd.pid(kp, kp / Ti, kp * Td)))
    found = {name: judged(process, controller) for name, controller in controllers.items()}
    costs = {name: cost / found["tuned PID"][0] for name, (cost, _) in found.items()}
    return costs | {"Ms": max(Ms for _, Ms in found.values())}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("study", choices=["optimum", "table"])
    parser.add_argument("--plants", type=int, default=100)
    parser.add_argument("--seed", type=int, default=2027)
    args = parser.parse_args()
    processes = [Process.random(args.seed, index) for index in range(args.plants)]
    study = optimum if args.study == "optimum" else compared
    table = pd.DataFrame([study(process) for process in processes], [process.kind for process in processes])
    print(table.describe().to_string(float_format="%.5g"))
    if args.study == "table":
        costs = pd.concat([table, table.rename(lambda _: "all")]).drop(columns=["Ms", "tuned PID"])
        groups = costs.groupby(level=0, sort=False)
        print("\nLoad cost over the tuned PID's:")
        print(groups.agg(["count", "median", "min", "max"]).to_string(float_format="%.2f"))
        print("\nPlants on which the tuned PID costs at most 5% more:")
        print((costs >= 1 / 1.05).groupby(level=0, sort=False).sum().to_string())


if __name__ == "__main__":
    main()
