"""Statistical models built on fitted priors, such as moderated t-tests."""
