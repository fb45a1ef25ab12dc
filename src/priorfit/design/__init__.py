"""Encoding of predictors for statistical models."""
