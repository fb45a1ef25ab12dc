# One peer on one data set, for speed.py: the fit, and the posterior mean and sd of every row.
arguments <- commandArgs(trailingOnly = TRUE)
peer <- arguments[1]
shape <- arguments[2]
rows <- as.integer(arguments[3])
values <- readBin(arguments[4], "double", 2 * rows)
x <- values[seq_len(rows)]
se <- values[rows + seq_len(rows)]
invisible(loadNamespace(peer))

by_mixsqp <- function() {
  grid <- seq(min(x), max(x), length.out = 300)
  likelihood <- if (shape == "counts") outer(x, grid, dpois) else dnorm(outer(x, grid, "-") / se) / se
  weights <- mixsqp::mixsqp(likelihood, control = list(verbose = FALSE))$x
  sums <- likelihood %*% cbind(weights, weights * grid, weights * grid^2)
  mean <- sums[, 2] / sums[, 1]
  list(mean = mean, sd = sqrt(pmax(sums[, 3] / sums[, 1] - mean^2, 0)), loglik = sum(log(sums[, 1])))
}

by_ashr <- function() {
  fit <- ashr::ash(x, se)
  list(mean = ashr::get_pm(fit), sd = ashr::get_psd(fit), loglik = ashr::get_loglik(fit))
}

seconds <- system.time(result <- switch(peer, mixsqp = by_mixsqp(), ashr = by_ashr()))[["elapsed"]]
peak_kb <- as.numeric(gsub("\\D", "", grep("^VmHWM", readLines("/proc/self/status"), value = TRUE)))
cat(sprintf('{"seconds": %g, "peak": %g, "log_likelihood": %.6f}\n', seconds, peak_kb / 1024, result$loglik))
