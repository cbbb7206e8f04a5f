"""One short file for each algorithm, and the registry that finds it by name."""
