"""Learners that solve a smooth objective over any parameters."""
