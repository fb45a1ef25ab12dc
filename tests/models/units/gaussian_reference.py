"""The linear mixed model by dense Gaussian conditioning, independent of the message passing."""

import numpy as np


def build_covariance(first, second, variances, persistence):
    """Return the covariance of the random effects between the rows of two tables."""
    covariance = 0.0
    for name, variance in variances.items():
        if name == "year":
            lags = np.abs(np.subtract.outer(first["year"], second["year"]))
            same_unit = np.equal.outer(first["unit"], second["unit"])
            covariance = covariance + variance * same_unit * persistence**lags
        elif name != "noise":
            covariance = covariance + variance * np.equal.outer(first[name], second[name])
    return covariance


def solve_model(table, design, variances, persistence):
    """Return the inverse covariance, the coefficients, their covariance, and the REML criterion."""
    covariance = build_covariance(table, table, variances, persistence)
    covariance = covariance + np.diag(variances["noise"] / table["weight"])
    inverse = np.linalg.inv(covariance)
    coefficient_covariance = np.linalg.inv(design.T @ inverse @ design)
    coefficients = coefficient_covariance @ design.T @ inverse @ table["y"]
    residuals = table["y"] - design @ coefficients
    criterion = np.linalg.slogdet(covariance)[1] - np.linalg.slogdet(coefficient_covariance)[1]
    return (
        inverse,
        coefficients,
        coefficient_covariance,
        criterion + residuals @ inverse @ residuals,
    )


def predict_targets(table, design, targets, target_design, variances, persistence):
    """Return the posterior mean and covariance of the targets' expected values."""
    inverse, coefficients, covariance, _ = solve_model(table, design, variances, persistence)
    cross = build_covariance(targets, table, variances, persistence)
    means = target_design @ coefficients + cross @ inverse @ (table["y"] - design @ coefficients)
    gradients = target_design - cross @ inverse @ design
    prior = build_covariance(targets, targets, variances, persistence)
    return means, prior - cross @ inverse @ cross.T + gradients @ covariance @ gradients.T
