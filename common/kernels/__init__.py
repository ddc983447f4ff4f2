"""Tuned forms of the lesson's techniques, each tested against the simple one."""
