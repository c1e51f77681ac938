"""Learners that compare rows with one another."""
