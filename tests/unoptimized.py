"""Import this fixture into a test file whose time goes on compiling programs that then run once."""

import jax
import pytest


@pytest.fixture(autouse=True, scope="module")
def unoptimized():
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", before)
