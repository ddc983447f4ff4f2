"""Measurements of the training scripts, each run in a fresh process."""
