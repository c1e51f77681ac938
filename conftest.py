from collections import Counter

import jax
import pytest

jax.config.update("jax_num_cpu_devices", 3)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """`slow_after(n)` and `exhaustive_after(n)` mark all but the first `n` cases of a test."""
    seen = Counter()
    for item in items:
        seen[test := item.nodeid.partition("[")[0]] += 1
        for tier in ("slow", "exhaustive"):
            if (mark := item.get_closest_marker(f"{tier}_after")) and seen[test] > mark.args[0]:
                item.add_marker(tier)


def pytest_runtest_setup(item):
    if item.get_closest_marker("nnx"):
        pytest.importorskip("flax.nnx", exc_type=ImportError)


@pytest.fixture(autouse=True)
def _names_for_examples(doctest_namespace):
    doctest_namespace.update(jax=jax, jnp=jax.numpy)
