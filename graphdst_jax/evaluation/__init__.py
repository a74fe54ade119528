"""Scoring predicted states, comparing runs, and the report."""
