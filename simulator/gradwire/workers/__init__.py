"""A worker's turn: its batches, the model that is lent to it, and the steppers that train it."""
