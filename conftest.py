import jax
import pytest

jax.config.update("jax_num_cpu_devices", 3)


def pytest_runtest_setup(item):
    if item.get_closest_marker("nnx"):
        pytest.importorskip("flax.nnx", exc_type=ImportError)


@pytest.fixture(autouse=True, scope="module")
def _release_compiled_programs():
    """Every compiled program holds memory maps, and a process may have only so many."""
    yield
    jax.clear_caches()
