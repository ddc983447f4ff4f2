"""What the training scripts share. The files here are the lesson; the folders are its plumbing."""

import sys

from .support.released import Finder

__version__ = "0.2.0"

sys.meta_path.insert(0, Finder())  # keeps the first release's import paths working
