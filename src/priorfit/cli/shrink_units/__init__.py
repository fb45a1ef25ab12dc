"""The `priorfit shrink-units` command."""
