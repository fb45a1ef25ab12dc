# Fit one lme4 model for benchmarks/units.py.
#
#   Rscript units.R TRAIN.csv TEST.csv FORMULA FAMILY OUTPUT.csv
#
# OUTPUT.csv gets the CPU seconds of the fit and its predictions, then one prediction for each row
# of TEST.csv. Reading the files is not timed.
suppressMessages(library(lme4))
arguments <- commandArgs(trailingOnly = TRUE)
train <- read.csv(arguments[1])
test <- read.csv(arguments[2])
formula <- as.formula(arguments[3])
family <- arguments[4]
seconds <- system.time({
  model <- suppressMessages(
    if (family == "gaussian") lmer(formula, train) else glmer(formula, train, family = family)
  )
  predictions <- predict(model, test, type = "response", allow.new.levels = TRUE)
})
writeLines(format(c(sum(seconds[1:2]), predictions), digits = 15), arguments[5])
