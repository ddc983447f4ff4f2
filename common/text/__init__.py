"""From files and downloads to tokens."""
