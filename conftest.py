import jax
import numpy as np
import pytest

jax.config.update("jax_num_cpu_devices", 3)


def pytest_runtest_setup(item):
    if item.get_closest_marker("nnx"):
        pytest.importorskip("flax.nnx", exc_type=ImportError)


@pytest.fixture(autouse=True)
def _names_for_examples(doctest_namespace):
    doctest_namespace.update(jax=jax, jnp=jax.numpy, np=np)
