"""Numerical tools that stay fast, accurate and differentiable under `vmap`. They know no statistics."""
