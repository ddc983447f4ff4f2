"""What the scripts and the Python API both call."""
