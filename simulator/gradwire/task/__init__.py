"""One model on one batch: its loss, its gradient and its metrics."""
