"""Profiles of real models, and `gradwire plan` from the command line."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from typer.testing import CliRunner

from gradwire import ConfigError
from gradwire.pipeline.profiling import profile
from gradwire.pipeline.tracing import trace
from gradwire_algorithms.planning.chain import Chain
from gradwire_experiments.cli import app
from gradwire_experiments.planning import models, planner, profiles
from gradwire_experiments.planning.plans import read_plan
from gradwire_experiments.planning.request import Request
from gradwire_experiments.planning.splitting import split
from places import ROOT, STORED
from planning_oracle import pipedream_text, random_case

CLUSTERS = ROOT / "experiments/clusters"
USERS_MODEL = """
from torch import nn
from sizes_of_planned import HIDDEN

def build(input_shape=(6,), num_classes=2, depth=1):
    middle = [nn.Linear(HIDDEN[0], HIDDEN[0]) for _ in range(depth)]
    return nn.Sequential(nn.Linear(input_shape[0], HIDDEN[0]), *middle, nn.Linear(HIDDEN[0], num_classes))
"""


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.setenv("GRADWIRE_CACHE", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    Path("graph.txt").write_text(pipedream_text(random_case(0, 6, 1)[0]))


def command(*arguments, cluster=CLUSTERS / "four.toml"):
    result = CliRunner().invoke(app, ["plan", *arguments, "--cluster", str(cluster)], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout) if "--json" in arguments else result.stdout


VIT_H_14 = {"width": 1280, "heads": 16, "patch": 14, "input_shape": [3, 518, 518], "num_classes": 1000}


@pytest.mark.parametrize(
    ("name", "keys", "layer", "depth", "flops"),
    [
        ("vit", VIT_H_14 | {"depth": 1}, "encoder.layers.encoder_layer_0", 32, 2_033_433_528_320),
        ("resnet152", {}, "", 1, 23_027_253_248),
        ("swin", {"width": 128, "depth": 1}, "features.5.0", 18, 30_861_893_632),
        ("bert_large", {"output": "pooled", "depth": 1}, "bert.encoder.layer.0", 24, 335_009_546_240),
    ],
    ids=["ViT-H/14", "ResNet-152", "Swin-B", "BERT-large"],
)
def test_forward_flops_of_large_models(name, keys, layer, depth, flops):
    """Of layers that are alike, one is traced."""
    if "bert" in name:
        pytest.importorskip("transformers")
    operators = profiles.profile_of(Request(name, keys)).operators
    assert (
        sum(each.forward_flops * (depth if each.name.startswith(layer) else 1) for each in operators) == flops
    )


class Skip(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 6, bias=False), nn.Linear(3, 4, bias=False)

    def forward(self, x):
        left, right = self.first(x).relu_().chunk(2, dim=1)
        return self.second(left) + x + right.sum()


def test_bytes_by_hand_with_a_skip_views_and_two_outputs():
    graph = profile(trace(Skip(), torch.zeros(5, 4)))
    assert [each.forward_flops for each in graph.operators] == [240, 0, 0, 120, 0, 0, 0]
    # Kept: the input, the ReLU's result (of which `left` is a view), and the output.
    assert [each.activation_bytes for each in graph.operators] == [80, 120, 0, 0, 0, 0, 80]
    chain = Chain.of(graph, 1.0, optimizer_states=2)
    assert list(chain.crossing) == [0, 80 + 120, 80 + 120, 80 + 60 + 60, 80 + 60 + 80, 60 + 80, 80 + 4, 0]
    assert chain.state[-1] == 4 * 4 * (24 + 12) and chain.seconds[-1] == 3 * 360


def test_activation_bytes_are_what_a_real_forward_pass_keeps():
    model = nn.Sequential(
        *(nn.Conv2d(3, 4, 3), nn.ReLU(inplace=True), nn.MaxPool2d(2), nn.Flatten(2), nn.GELU()),
        nn.TransformerEncoderLayer(16, 2, 32, dropout=0, batch_first=True),
    )
    x, kept = torch.randn(2, 3, 10, 10), []
    with torch.autograd.graph.saved_tensors_hooks(kept.append, lambda _: None):
        kept.append(model(x))
    sizes = {each.untyped_storage().data_ptr(): each.untyped_storage().nbytes() for each in kept}
    real = sum(sizes.values()) - sum(p.nbytes for p in model.parameters() if p.data_ptr() in sizes)
    counted = sum(each.activation_bytes for each in profile(trace(model, x)).operators)
    assert counted == pytest.approx(real, rel=0.01)  # the fused attention also keeps a number for each query


def test_tied_weights_are_held_once_and_travel_and_frozen_ones_have_no_gradient():
    model = nn.Sequential(nn.Linear(4, 4, bias=False), *(nn.Linear(4, 4, bias=False) for _ in range(3)))
    model[0].requires_grad_(False)
    model[3].weight = model[1].weight
    chain = Chain.of(profile(trace(model, torch.zeros(1, 4))), 1.0, optimizer_states=0)
    assert list(chain.state) == [0, 64, 192, 320, 320] and list(chain.crossing) == [0, 16, 80, 80, 0]
    assert list(chain.seconds) == [0, 32, 128, 224, 320]


def test_no_cut_parts_a_tensor_from_a_view_that_is_written():
    class Masked(Skip):
        def forward(self, x):
            hidden = self.first(x)
            hidden[:, :2].zero_()
            return self.second(hidden[:, 1:4])

    graph = profile(trace(Masked(), torch.zeros(5, 4)))
    assert [each.name for each in graph.operators if not each.may_start_stage] == ["zero_"]


def test_a_run_gets_so_many_stages_or_the_fewest_that_fit():
    model = nn.Sequential(*(nn.Linear(100, 100, bias=False) for _ in range(6)))
    options = {"model": model, "inputs": torch.zeros(1, 100), "microbatches": 4}
    assert split(stages=3, **options).cuts == ("2:linear", "4:linear")
    assert split(memory_bytes=400_000, **options).cuts == ("3:linear",)  # a layer takes 120 kB
    assert len(split(memory_bytes=130_000, schedule="gpipe", **options).stages) == 6
    with pytest.raises(ConfigError, match="is missing"):
        split(memory_bytes=130_000, **options)
    with pytest.raises(ConfigError, match="cut into 6 at most"):
        split(stages=7, **options)


def test_a_users_model_is_measured_once_and_again_when_it_changes(monkeypatch):
    Path("net.py").write_text(USERS_MODEL)
    Path("sizes_of_planned.py").write_text("HIDDEN = [8]")
    options = ["net.py:build", "--depth=2", "--classes=3", "--batch-size=8", "--microbatches=2", "--json"]
    first = command(*options, "--measure", "--device=cpu")
    assert first["forward_flops"] == 2 * 4 * (6 * 8 + 2 * 64 + 8 * 3) and "CPU" in first["measured"]
    assert command(*options, "--measure", "--device=cpu") == first
    assert command(*options, "--measure", "--device=cpu", "--refresh") != first
    sys.modules["sizes_of_planned"].HIDDEN[0] = 1
    assert command(*options, "--measure", "--device=cpu")["forward_flops"] == 2 * 4 * (6 + 2 + 3)


def test_the_cache_spares_the_trace_unless_it_is_damaged_or_of_another_format(monkeypatch):
    traces, traced = [], models.traced
    monkeypatch.setattr(models, "traced", lambda request: traces.append(request) or traced(request))
    options = ["logreg", "--image-size=8", "--json"]
    first = command(*options)
    assert command(*options) == first and len(traces) == 1 and first["forward_flops"] == 2 * 192 * 10
    (file,) = Path("cache/profiles").iterdir()
    for text in (file.read_text()[:-9], file.read_text().replace('_version": 1', '_version": 2')):
        file.write_text(text)
        assert command(*options) == first
    assert len(traces) == 3


def test_plans_and_profiles_are_saved_read_and_drawn():
    cluster = Path("odd.toml")
    cluster.write_text("devices = [{ name = '$[bold]\\frac' }, { name = \"\\u001b[2J\", speed = 2 }]")
    text = command("graph.txt", "--out=p.json", "--save-profile=g.json", "--timeline=s.svg", cluster=cluster)
    assert "$[bold]\\frac" in text and "\x1b" not in text and "the least possible" in text
    assert "$[bold]\\frac" in Path("s.svg").read_text().replace("\\$", "$")
    assert command("g.json", "--json", cluster=cluster) == json.loads(Path("p.json").read_text())
    assert len(read_plan(Path("p.json")).cuts) == 1
    with pytest.raises(ConfigError, match="a gradwire profile, not a plan"):
        read_plan(Path("g.json"))
    Path("p.json").write_text(Path("p.json").read_text().replace('_version": 1', '_version": 2'))
    with pytest.raises(ConfigError, match="format version 2"):
        read_plan(Path("p.json"))


def test_the_stored_plan_and_profile_open_and_still_fit_their_model():
    """Every later version must open these files as they are. They are of `cnn`, in two stages."""
    plan, stored = read_plan(STORED / "plan.json"), STORED / "profile.json"
    assert (len(plan.stages), plan.microbatches, plan.schedule) == (2, 4, "1f1b")
    traced = models.traced(Request("cnn"))
    assert plan.signature == traced.signature and set(plan.cuts) < {each.name for each in traced.operators}
    again = command(str(stored), "--stages=2", "--microbatches=4", "--json")
    assert again["bottleneck_seconds"] == pytest.approx(plan.bottleneck_seconds)
    Path("later.json").write_text(stored.read_text().replace('_version": 1', '_version": 99'))
    with pytest.raises(ConfigError, match=r"format version 99.*Upgrade"):
        command("later.json")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("graph.txt --out graph.txt", "holds something other than a plan"),
        ("graph.txt --depth 3", "--depth: needs a model"),
        ("graph.txt --replicas 5", "takes 5 devices, and the cluster has 4"),
        ("graph.txt --schedule gpip", 'Did you mean "gpipe"'),
        ("grph.txt", "grph.txt cannot be read"),
        ("resnet15", "Did you mean"),
        ("logreg --depth 3", "model.depth: logreg has no such option"),
        ("logreg --sequence-length 3", "takes images"),
        ("logreg --batch-size 6 --microbatches 4", "does not divide"),
    ],
)
def test_bad_options_are_refused(arguments, message):
    with pytest.raises(ConfigError, match=message):
        command(*arguments.split())
    assert Path("graph.txt").read_text().startswith("node")


def test_a_profile_is_planned_without_torch():
    code = "import sys; from gradwire_experiments.cli import app; app(standalone_mode=False); print(*sys.modules)"
    arguments = ["plan", "graph.txt", "--cluster", CLUSTERS / "four.toml"]
    done = subprocess.run(
        [sys.executable, "-c", code, *arguments], capture_output=True, text=True, check=True
    )
    assert "Slowest stage" in done.stdout and "torch" not in done.stdout.split()


def test_the_shipped_cluster_has_sixteen_devices_on_seven_kinds_of_link():
    rates = planner.read_cluster(CLUSTERS / "sixteen.toml").bandwidths()
    assert rates.shape == (16, 16) and len(set(rates[rates < float("inf")])) == 7
