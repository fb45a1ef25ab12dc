# mashr's recommended pipeline, for benchmarks/multivariate.py.
# Usage: Rscript multivariate.R DIRECTORY CORRELATION
# DIRECTORY holds x.csv and se.csv, and receives mean.csv, lfsr.csv and seconds.txt (CPU time).
# CORRELATION is "estimate" or "identity".
suppressMessages(library(mashr))
arguments <- commandArgs(trailingOnly = TRUE)
locate_file <- function(name) file.path(arguments[1], name)
read_matrix <- function(name) as.matrix(read.csv(locate_file(name), header = FALSE))
write_matrix <- function(values, name) {
  write.table(values, locate_file(name), sep = ",", row.names = FALSE, col.names = FALSE)
}
x <- read_matrix("x.csv")
se <- read_matrix("se.csv")
set.seed(1)

start_time <- proc.time()
data <- mash_set_data(x, se)
if (arguments[2] == "estimate") {
  data <- mash_update_data(data, V = estimate_null_correlation_simple(data))
}
strong <- get_significant_results(mash_1by1(data), 0.05)
covariances <- cov_canonical(data)
if (length(strong) > ncol(x)) {
  principal <- cov_pca(data, min(5, ncol(x) - 1), subset = strong)
  covariances <- c(covariances, cov_ed(data, principal, subset = strong))
}
result <- mash(data, covariances, verbose = FALSE)
duration <- proc.time() - start_time

write_matrix(get_pm(result), "mean.csv")
write_matrix(get_lfsr(result), "lfsr.csv")
writeLines(format(duration[["user.self"]] + duration[["sys.self"]]), locate_file("seconds.txt"))
