"""Telling stock code from edited code, and what a run records and reports about its edits."""
