"""Errors, storage, and the names that earlier releases offered."""
