"""Real bugs of released engines: whether the default suites, and other methods, catch them."""
