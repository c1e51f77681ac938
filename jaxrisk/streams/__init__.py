"""Evaluation of rows that pass by in batches, in a state of fixed size."""
