"""The JSON model file, whose format docs/model-file.md describes."""
