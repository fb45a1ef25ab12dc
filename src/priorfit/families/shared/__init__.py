"""Fitting algorithms and base classes that several families use."""
