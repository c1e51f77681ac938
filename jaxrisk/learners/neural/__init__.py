"""Learners that train by gradient steps, epoch after epoch."""
