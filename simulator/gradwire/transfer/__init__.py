"""Transfer learning: pretrained weights, new heads, frozen backbones and the best model of a run."""
