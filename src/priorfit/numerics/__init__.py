"""Numerical building blocks that do not depend on likelihoods or priors."""
