"""Showing results: tables, comparisons, pages and replies. `evaluate.py` supplies the scores."""
