"""From a config, and perhaps weights and an --edit file, to a plain model."""
