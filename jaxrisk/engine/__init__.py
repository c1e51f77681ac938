"""Runs replicates: batches, running sums, devices and progress. It knows no statistics, and is private."""
