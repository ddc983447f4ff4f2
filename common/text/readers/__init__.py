"""From the bytes of one file to its text or its records."""
