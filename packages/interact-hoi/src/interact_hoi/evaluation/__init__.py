"""Evaluators, task metrics and benchmark protocols for human-object interaction."""
