"""Devices and hosts are fixed when JAX starts, so these sweeps run this file in processes of their own."""

import os
import socket
import subprocess
import sys

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

import jaxdelay as jd


def run(**options):
    def cell(seed, size, data):
        seed = eqx.error_if(seed, seed == 41, "An unlucky seed.")
        x = jax.random.normal(jax.random.key(seed), data.shape) + data
        # A loop whose length differs between cells, and so between devices.
        halved = jax.lax.while_loop(lambda y: y > 1, lambda y: y / 2, jnp.abs(x).sum() * seed)
        return {"solved": jnp.linalg.solve(x.T @ x, x[0])[:size], "halved": halved}

    shared = {"data": np.linspace(0, 1, 900).reshape(300, 3)}
    return jd.sweep(cell, {"seed": range(70), "size": [2, 3]}, static="size", shared=shared, **options)


def start(devices, *arguments):
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": str(devices), "JAX_PLATFORMS": "cpu"}
    return subprocess.Popen([sys.executable, __file__, *map(str, arguments)], env=environment)


def finish(*processes):
    try:
        assert [process.wait(120) for process in processes] == [0] * len(processes)
    finally:
        for process in processes:
            process.kill()
            process.wait()


def assert_identical(path, expected):
    result = jd.SweepResult.load(path)
    np.testing.assert_array_equal(result.message, expected.message)
    for name, values in expected.values.items():
        np.testing.assert_array_equal(result.values[name], values)


def test_devices_and_hosts_give_the_bits_of_one_device(tmp_path):
    expected = run()
    assert np.flatnonzero(~expected.ok.all(axis=1)).tolist() == [41]

    finish(start(3, tmp_path / "devices"))
    assert_identical(tmp_path / "devices", expected)

    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{free.getsockname()[1]}"
    finish(*(start(2, tmp_path / "hosts", address, host) for host in (0, 1)))
    assert_identical(tmp_path / "hosts", expected)
    assert_identical(tmp_path / "hosts.1", expected)


if __name__ == "__main__":
    if len(sys.argv) > 2:
        jax.distributed.initialize(
            sys.argv[2],
            num_processes=2,
            process_id=int(sys.argv[3]),
            coordinator_bind_address=sys.argv[2],
            cluster_detection_method="deactivate",
        )
    run(path=sys.argv[1])
