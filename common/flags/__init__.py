"""From words to a typed Options: the command line and config files. Nothing here imports torch."""
