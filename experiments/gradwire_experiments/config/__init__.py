"""A run's config: its files, its overrides and the code that it names."""
