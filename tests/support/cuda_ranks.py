"""Under a launcher: continue each case on the GPU, to a number of rounds. Usage: FOLDER ROUNDS"""

import json
import sys
from pathlib import Path

import synchronised
import training_cases
import transfer_cases
from gradwire_experiments import run

CASES = {
    f"{module.__name__}-{case}": module.config(case, device="cuda", rounds=6)
    for module in (training_cases, transfer_cases)
    for case in module.CASES
}

if __name__ == "__main__":
    folder, rounds = sys.argv[1:]
    for case, config in CASES.items():
        run(config | {"rounds": int(rounds)}, out=Path(folder, case))
    Path(folder, "sync_batchnorm.json").write_text(json.dumps(synchronised.facts("cuda")))
