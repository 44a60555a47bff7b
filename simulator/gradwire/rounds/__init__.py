"""The server's side of training: settings, rounds, evaluations and checkpoints."""
