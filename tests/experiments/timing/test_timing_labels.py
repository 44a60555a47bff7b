"""The names and colours that runs have in tables and figures."""

from gradwire_experiments.results.figures import line_styles
from gradwire_experiments.results.labels import family, labels, method


def config(aggregator="mean", algorithm="sgd", seed=0, lr=0.1, **options):
    return {
        "seed": seed,
        "algorithm": {"name": algorithm, "lr": lr},
        "aggregator": {"name": aggregator, **options},
    }


def test_a_method_is_named_by_its_plugins():
    assert method(config()) == "dense"
    assert method(config(algorithm="fedavg")) == "fedavg"
    assert method(config("topk", "fedavg", feedback="ef", ratio=0.1)) == "fedavg + topk + ef"
    assert method(config("median", compressor={"name": "qsgd", "bits": 4})) == "median + qsgd"
    assert method(config("/home/me/mine.py:My\x1b[2JRule")) == r"My\x1b[2JRule"


def test_labels_show_only_what_differs_within_a_method():
    configs = [config(lr=1), config("topk", k=5), config("topk", k=5, seed=1), config("topk", k=9)]
    assert labels(configs, ignore=["seed"]) == ["dense", "topk (k=5)", "topk (k=5)", "topk (k=9)"]
    assert labels(configs)[2] == "topk (seed=1, k=5)"
    assert labels([config(), config()], ["a", "b"]) == ["dense [a]", "dense [b]"]


def test_a_method_keeps_its_colour_in_any_company():
    families = [family(config(name)) for name in ("mean", "topk", "mine.py:Rule", "topk")]
    together = line_styles(families)
    assert [style["color"] for style in together] == [line_styles([each])[0]["color"] for each in families]
    assert len({(style["color"], style["linestyle"]) for style in together}) == 4
