"""The server's side of training: rounds, participation, evaluations and checkpoints."""
