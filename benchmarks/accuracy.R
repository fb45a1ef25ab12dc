# Posterior means from ashr and deconvolveR, with their defaults, for accuracy.py.
# Each input file holds the values and then their scales; the answer goes beside it.
arguments <- commandArgs(trailingOnly = TRUE)
peer <- arguments[1]
counts <- arguments[2] == "counts"

by_ashr <- function(x, scale) {
  ashr::get_pm(if (counts) ashr::ash_pois(x, scale) else ashr::ash(x, scale))
}

by_deconvolver <- function(x, scale) {
  if (counts) {
    grid <- seq(max(x) / 200, max(x), length.out = 100)
    fit <- deconvolveR::deconv(grid, x, family = "Poisson", ignoreZero = FALSE, n = max(x) + 1)
    likelihood <- outer(x, grid, dpois)
  } else {
    grid <- seq(min(x), max(x), length.out = 100)
    fit <- deconvolveR::deconv(grid, x, family = "Normal")
    likelihood <- dnorm(outer(x, grid, "-"))
  }
  weights <- fit$stats[, "g"]
  drop(likelihood %*% (weights * grid) / likelihood %*% weights)
}

for (path in list.files(arguments[3], "\\.in$", full.names = TRUE)) {
  rows <- matrix(readBin(path, "double", file.size(path) / 8), ncol = 2)
  method <- switch(peer, ashr = by_ashr, deconvolveR = by_deconvolver)
  means <- tryCatch(method(rows[, 1], rows[, 2]), error = function(e) rep(NaN, nrow(rows)))
  writeBin(as.double(means), sub("in$", "out", path))
}
