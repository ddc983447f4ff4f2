"""A run under way: its clock, its log, its checkpoints, its health and its signals."""
