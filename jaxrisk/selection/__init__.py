"""Choosing, tuning, comparing and averaging learners."""
