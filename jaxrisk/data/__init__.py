"""The input boundary: whatever users hold becomes checked arrays here, on the host, before any training."""
