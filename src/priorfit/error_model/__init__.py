"""Corrections for standard errors that are computed from the same sample as their estimates."""
