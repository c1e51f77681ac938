import jax
import pytest

jax.config.update("jax_num_cpu_devices", 3)


@pytest.fixture(autouse=True, scope="session")
def _compile_each_program_once(tmp_path_factory):
    jax.config.update("jax_compilation_cache_dir", str(tmp_path_factory.mktemp("programs")))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


@pytest.fixture(autouse=True, scope="module")
def _release_compiled_programs():
    """Every compiled program holds memory maps, and a process may have only so many."""
    yield
    jax.clear_caches()
