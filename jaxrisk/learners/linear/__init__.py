"""Learners whose model is a coefficient for each feature, and the constant that has none."""
