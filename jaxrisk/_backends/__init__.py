"""The array functions that run in JAX or in NumPy."""
