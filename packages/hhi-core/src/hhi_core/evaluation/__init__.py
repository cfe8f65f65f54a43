"""Evaluators, the protocols that score with them, and reports."""
