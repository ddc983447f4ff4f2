"""Errors, storage, and telling stock code from edited code."""
