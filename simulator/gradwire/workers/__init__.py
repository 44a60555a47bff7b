"""Training on the workers: their batches, the model that they take turns to use, and the steppers."""
