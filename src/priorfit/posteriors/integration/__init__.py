"""Numerical integration of posteriors that have no closed form."""
