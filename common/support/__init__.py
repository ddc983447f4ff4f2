"""Errors, storage, and other help that needs nothing else of ours."""
