"""The clock, FLOPs, memory, the dtype audit and evaluation."""
