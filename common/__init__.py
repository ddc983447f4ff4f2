"""What the training scripts share. docs/development.md maps the modules."""

__version__ = "0.1.0"
