"""Selection of the form in which the prior depends on each row's precision."""
