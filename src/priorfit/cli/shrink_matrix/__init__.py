"""`priorfit shrink-matrix`: from a matrix and a design to shrunken contrasts."""
