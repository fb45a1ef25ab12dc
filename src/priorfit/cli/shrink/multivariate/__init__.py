"""`priorfit shrink` for several estimates of each unit, in a wide or a long table."""
