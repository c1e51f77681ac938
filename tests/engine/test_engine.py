import re
import socket
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial

import jaxrisk
from jaxrisk import learners, losses, plans
from jaxrisk._numerics.jaxprs import Cost
from jaxrisk.engine import _sizing
from jaxrisk.engine._driver import Driver
from jaxrisk.engine._replicate import replicate
from jaxrisk.engine._tally import Output, folded
from tests.helpers import KEY, classification, compilations, near, regression

pytestmark = pytest.mark.internals


def index_step(scale, b):
    return Output(sums=scale * b, buckets=scale * b, kept=(scale * b, b % 2 == 1, b))


@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.parametrize("run", [*map(jaxrisk.Run, (1, 7, 10, 64)), jaxrisk.Run(8, jax.devices())])
def test_every_replicate_counts_once(run, traced):
    def tally(scale):
        return replicate(Partial(index_step, scale), 50, run, buckets=5)

    scale = np.ones(2**13, np.float32)  # Enough work for several threads.
    sums, buckets, kept, used = (jax.jit(tally) if traced else tally)(scale)
    assert sums[0] == 1225 and used == 50
    np.testing.assert_array_equal(folded(buckets, 5)[:, 0], np.arange(50).reshape(10, 5).sum(axis=0))
    np.testing.assert_array_equal([kept[0][:, 0], kept[1], kept[2]], [np.arange(50), np.arange(50) % 2, np.arange(50)])


def test_ten_million_terms_add_up_in_float32():
    tally = replicate(Partial(lambda value, b: Output(sums=value + 0 * b), np.float32(0.1)), 10**7, jaxrisk.Run(16))
    assert tally.sums == near(1e6, rel=1e-6)


def risks(alpha, run):
    result = jaxrisk.bootstrap_risk(
        KEY, learners.ridge(alpha), *regression(), loss=losses.squared, plan=plans.Bootstrap(25), run=run
    )
    return result.risk, (result.monte_carlo_error, result.replicates.test)


@pytest.mark.slow
def test_batch_size_and_devices_change_rounding_only():
    expected = risks(2.0, jaxrisk.Run(1))
    spread = jaxrisk.Run(7, jax.devices())
    for run in (jaxrisk.Run(64), spread):
        jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-4), risks(2.0, run), expected)
    with compilations() as seen:
        slope = (float(risks(2.1, spread)[0]) - float(risks(1.9, spread)[0])) / 0.2
    assert not seen
    assert jax.jit(jax.grad(lambda alpha: risks(alpha, spread)[0]))(2.0) == near(slope, rel=0.01)


HOST = """
import sys, jax, jax.numpy as jnp, numpy as np
jax.config.update("jax_platforms", "cpu")
address, rank = sys.argv[1], int(sys.argv[2])
jax.distributed.initialize(address, 2, rank, cluster_detection_method="deactivate", coordinator_bind_address=address)
import jaxrisk

def predict(model, x):
    return jnp.full(len(x), model)

def fit(factor, key, x, y, weight):
    return factor * (weight @ y) / weight.sum()

def risk(factor, devices):
    learner, y = jaxrisk.Learner(jax.tree_util.Partial(fit, factor), predict), np.arange(20.0)
    plan, run = jaxrisk.plans.MonteCarlo(21), jaxrisk.Run(4, devices)
    key, loss = jax.random.key(0), jaxrisk.losses.squared
    return jaxrisk.cross_validate(key, learner, y, y, loss=loss, plan=plan, run=run).risk

slope = jax.jit(jax.grad(risk), static_argnums=1)(0.5, tuple(jax.devices()))
print("result", jax.device_count(), risk(0.5, jax.devices()), risk(0.5, None), slope, risk(1.0, None) - risk(0.0, None))
"""


@pytest.mark.slow
def test_two_processes_agree_with_one_device():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    hosts = [
        subprocess.Popen([sys.executable, "-c", HOST, address, r], stdout=subprocess.PIPE, text=True) for r in "01"
    ]
    try:
        outputs = [host.communicate(timeout=200)[0] for host in hosts]
    finally:
        for host in hosts:
            host.kill()
    for output in outputs:
        devices, shared, alone, slope, secant = map(float, output.split("result")[1].split()[:5])
        assert devices == 2 and shared == near(alone, rel=1e-5) and slope == near(secant, rel=1e-4)


def count_tests(key, split):
    return split.test.sum()


def test_progress_shows_only_when_asked_and_never_under_a_trace(capsys):
    def run(progress):
        return jaxrisk.resample(KEY, count_tests, 5, plan=plans.LeaveOneOut(), run=jaxrisk.Run(2, progress=progress))

    run(None), run(False), jax.jit(lambda: run(True))()
    assert capsys.readouterr().err == ""
    run(True)
    assert "5/5" in capsys.readouterr().err


def test_an_interrupt_lands_within_three_batches(monkeypatch):
    seen = []

    def step(b):
        jax.debug.callback(seen.append, b)
        return Output(sums=b)

    def interrupt(bar, count):
        raise KeyboardInterrupt

    monkeypatch.setattr("tqdm.auto.tqdm.update", interrupt)
    with pytest.raises(KeyboardInterrupt):
        replicate(Partial(step), 10_000, jaxrisk.Run(4, progress=True))
    assert 4 <= len(seen) <= 12


def test_work_that_cannot_fit_is_refused_with_its_size():
    with pytest.raises(ValueError, match=r"Keeping .* needs about [\d,.]+ GB"):
        jaxrisk.resample(KEY, lambda key, split: split, 10**6, plan=plans.Bootstrap(10**6))
    with pytest.raises(ValueError, match=r"batch of 1,000,000 .*batch_size"):
        jaxrisk.resample(KEY, count_tests, 10**6, plan=plans.Bootstrap(10**6), run=jaxrisk.Run(10**6))


@pytest.mark.slow
def test_the_cuda_program_is_batched_precise_and_stays_on_the_device():
    def both(x, y):
        options = {"plan": plans.Bootstrap(64), "run": jaxrisk.Run(16)}
        logistic = learners.pipeline(learners.standardize(), learners.logistic(classes=3))
        return (
            jaxrisk.bootstrap_risk(KEY, learners.ridge(), x, y, loss=losses.squared, **options).risk
            + jaxrisk.bootstrap_risk(KEY, logistic, x, y, loss=losses.log_loss, **options).risk
        )

    traced = jax.jit(jax.grad(both)).trace(*classification(classes=3))
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    products = [line for line in text.splitlines() if "stablehlo.dot_general" in line]
    assert products and all("HIGHEST" in line for line in products)
    assert re.search(r"(cholesky|potrf).*tensor<16x4x4xf32>", text)
    assert not re.search("lapack|callback|outfeed|stablehlo.send", text)


def test_importing_changes_no_setting_and_starts_no_backend():
    code = """
import jax
before = dict(jax.config.values)
import jaxrisk, sys
assert {name: jax.config.values[name] for name in before} == before and "matplotlib" not in sys.modules
jax.config.update("jax_num_cpu_devices", 2)  # It raises once a backend has started.
"""
    assert subprocess.run([sys.executable, "-c", code], timeout=100).returncode == 0


def test_a_users_batched_lapack_call_gets_one_thread(monkeypatch):
    threads = []
    monkeypatch.setattr("jaxrisk.engine._sizing.CORES", 2)
    monkeypatch.setattr("jaxrisk.engine._replicate.Driver", lambda *args: threads.append(args[1]) or Driver(*args))
    for solve in (jaxrisk.solve, jnp.linalg.solve):
        step = Partial(lambda a, b, solve=solve: Output(sums=solve(a + b, a[0])), np.eye(3))
        replicate(step, 100, jaxrisk.Run())
    assert threads == [2, 1]


def test_keys_can_be_kept_and_differ_between_replicates():
    keys = jaxrisk.resample(KEY, lambda key, split: key, 5, plan=plans.LeaveOneOut(), run=jaxrisk.Run(2))
    assert keys.dtype == KEY.dtype and len(np.unique(jax.random.key_data(keys), axis=0)) == 5


@pytest.mark.parametrize("count", [100, 1000, 10_000])
def test_rounding_a_batch_size_does_not_break_the_memory_limit(count):
    for largest in range(10**6, 10**7, 10**5):
        stage = Cost(largest, shared=20 * largest, work=100.0 * largest, calls_out=False)
        size = _sizing.batch_size(jaxrisk.Run(), count, [stage], threads=2, traced=False)
        assert 2 * size * _sizing._ALIVE * largest <= _sizing._CPU_MEMORY
