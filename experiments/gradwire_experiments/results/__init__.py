"""Finding runs, and naming and showing what they logged."""
