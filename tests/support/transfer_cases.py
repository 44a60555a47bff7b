"""Small runs with a frozen backbone. Under a launcher: continue each to a number of rounds. Usage: FOLDER ROUNDS"""

import sys
from pathlib import Path

from gradwire_experiments import run

# Four workers of 12 examples in batches of 4: an epoch of "sgd" is 3 rounds.
BASE = {
    "workers": 4,
    "rounds": 7,
    "batch_size": 4,
    "eval_every": 2,
    "keep_best": True,
    "device": "cpu",
    "data": {"name": "synthetic", "examples": 48, "test_examples": 205, "classes": 3, "shape": [2, 6, 6]},
    "algorithm": {"name": "sgd", "lr": 0.01, "momentum": 0.9},
}
FROZEN = {"name": "cnn", "norm": "batch", "weights": "random", "freeze": True, "head": [8]}
LOCAL = {"lr": 0.01, "local_steps": 1}
CASES = {
    "frozen": {"model": FROZEN, "data": BASE["data"] | {"validation": 8}, "eval_clients": True},
    "augmented": {"model": FROZEN, "data": BASE["data"] | {"augment": True}},
    "unfrozen": {
        "model": FROZEN | {"unfreeze_after": 1},
        "aggregator": {"name": "powersgd", "feedback": "ef"},
    },
    "scaffold": {
        "model": FROZEN | {"unfreeze_after": 0.5},
        "algorithm": {"name": "scaffold", **LOCAL},
        "cohort": 3,
    },
    "gossip": {"model": FROZEN | {"unfreeze_after": 1.3}, "algorithm": {"name": "gossip", **LOCAL}},
    "fedbuff": {"model": FROZEN | {"unfreeze_after": 0.5}, "algorithm": {"name": "fedbuff", **LOCAL}},
}


def config(case, **changes):
    return BASE | CASES[case] | changes


if __name__ == "__main__":
    for case in CASES:
        run(config(case, rounds=int(sys.argv[2])), out=Path(sys.argv[1], case))
