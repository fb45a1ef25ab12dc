"""Iterative maximisation: one result type, one Newton loop and the searches in one variable."""
