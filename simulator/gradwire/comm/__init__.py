"""Groups of workers, the collectives between them, and the count of their bytes."""
