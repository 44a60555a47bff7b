"""Small runs in generations. Under a launcher: run or continue each in some folders. Usage: FOLDER..."""

import sys
from pathlib import Path

from gradwire_experiments import run
from training_cases import BASE, EF, UNEQUAL, local

SMALL = BASE | {
    "workers": 3,
    "rounds": 3,
    "checkpoint_every": 1,
    "eval_every": 3,
    "data": BASE["data"] | {"test_examples": 105, "validation": 10},
    "model": {"name": "cnn"},  # whose convolutions have biases
    "algorithm": {"lr": 0.01, "momentum": 0.9, "schedule": {"name": "cosine", "warmup": 1}},
    "evolution": {"name": "kels", "generations": 2, "split_rate": 0.5},
}
CASES = {
    "kels": SMALL | {"aggregator": {"name": "powersgd", "feedback": "ef"}, "model": BASE["model"]},
    "wels": SMALL
    | {
        "algorithm": local("fedbuff", buffer=2),
        "compute": UNEQUAL,
        "aggregator": EF,
        "evolution": {"name": "wels", "generations": 2},
    },
}

if __name__ == "__main__":
    for folder in sys.argv[1:]:
        for name, case in CASES.items():
            run(case, out=Path(folder, name))
