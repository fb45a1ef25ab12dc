"""Decisions and rankings, computed from a `PosteriorSource`. `Posterior` documents them.

Nothing here reads a source's prior, which may differ from row to row.
"""
