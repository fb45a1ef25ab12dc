"""Posteriors under a prior that varies from row to row."""
