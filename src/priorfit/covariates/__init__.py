"""Priors whose location and scale vary from row to row."""
