"""Runs replicates: ranges, batches, tallies, devices, progress and checkpoints. It knows no statistics."""
