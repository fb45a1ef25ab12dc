"""`priorfit shrink`."""
