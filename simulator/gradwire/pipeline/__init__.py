"""Models that are cut into stages: tracing, profiles, and training with a process for each stage."""
