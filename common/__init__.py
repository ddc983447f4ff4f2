"""What the training scripts share. The files here are the lesson; the folders are its plumbing."""

import sys

from .compat import OldPaths

__version__ = "0.5.0"

sys.meta_path.append(OldPaths())  # asked last, so only about modules that no longer exist
