"""Large models on 16 unequal devices: how long planning takes, and what it gains over an even split.

python experiments/benchmarks/planning.py [--cluster FILE] [--exact]
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from gradwire_algorithms.planning.chain import Chain
from gradwire_algorithms.planning.costs import Hardware, Problem
from gradwire_algorithms.planning.parmesan import partition_then_map
from gradwire_algorithms.planning.search import Search
from gradwire_experiments.planning.planner import read_cluster
from gradwire_experiments.planning.profiles import read_profile

MODELS = {
    "ViT-H/14": ["vit_h_14"],
    "ResNet-152": ["resnet152"],
    "Swin-L": ["swin_l"],
    "BERT-large": ["bert_large"],
    "BERT-large, untied": ["bert_large", "--set", "tied=false"],
    "Semantic FPN": ["semantic_fpn"],
}


def row(name: str, cluster: Path, exact: bool) -> dict[str, str]:
    """The whole command is timed, from an empty cache."""
    with tempfile.TemporaryDirectory() as folder:
        saved = Path(folder, "profile.json")
        options = ["--cluster", str(cluster), "--refresh", "--json", "--save-profile", str(saved)]
        command = [sys.executable, "-m", "gradwire_experiments", "plan", *MODELS[name], *options]
        start = time.perf_counter()
        plan = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
        elapsed, graph = time.perf_counter() - start, read_profile(saved)

    devices, seconds = read_cluster(cluster), plan["bottleneck_seconds"]
    chain = Chain.of(graph, devices.flops_per_second, optimizer_states=1)
    problem = Problem(chain, Hardware.of(devices), plan["microbatches"])
    apart = partition_then_map(problem)
    cells = {
        "Model": name,
        "Operators": f"{plan['operators']:,}",
        "Stages": str(len(plan["stages"])),
        "Slowest stage": f"{1000 * seconds:.3g} ms",
        "Gain over an even split": f"{plan['even_split_seconds'] / seconds:.2f}x",
        "Over mapping it": f"{problem.bottleneck(apart) / seconds:.2f}x" if apart else "-",
        "Above the bound": f"{seconds / plan['lower_bound_seconds'] - 1:.1%}",
    }
    if exact:
        search, least = Search(problem), seconds
        while better := search.within(least * (1 - 1e-9)):
            least = problem.bottleneck(better)
        cells["Above the optimum"] = f"{seconds / least - 1:.1%}"
    return cells | {"Planned in": f"{elapsed:.0f} s"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cluster", type=Path, default=Path(__file__).parents[1] / "clusters/sixteen.toml")
    parser.add_argument("--exact", action="store_true", help="find the optimum too, which takes minutes")
    arguments = parser.parse_args()
    for number, name in enumerate(MODELS):
        cells = row(name, arguments.cluster, arguments.exact)
        if not number:
            print(f"| {' | '.join(cells)} |\n|{'---|' * len(cells)}")
        print(f"| {' | '.join(cells.values())} |", flush=True)


if __name__ == "__main__":
    main()
