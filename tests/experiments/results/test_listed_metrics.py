"""The summary, the report and the timing take their metrics from the log, whatever the task calls them."""

import json
import math
import re
from contextlib import closing
from dataclasses import asdict

import pytest

from gradwire import ConfigError, read_log
from gradwire.storage.log_writer import LogWriter
from gradwire.task.metrics import USUAL_METRICS, Metric
from gradwire_experiments import run
from gradwire_experiments.report import comparison
from gradwire_experiments.report.runs import read_runs
from gradwire_experiments.results import summary
from gradwire_experiments.results.metric import metrics_of
from report_logs import command, report, write

# No name says which way is better, and one of the metrics is never logged.
LISTED = (
    Metric("bleu", "BLEU", rises=True),
    Metric("ppl", "perplexity", rises=False),
    Metric("hits", "hit rate", rises=True, percent=True),
    Metric("nll", "log loss", rises=False),
)


def language_run(root, perplexities, **keys):
    """Its accuracy, which is logged but not listed, is highest where its perplexity is worst."""
    columns = {"ppl": perplexities, "nll": list(map(math.log, perplexities))} | keys.pop("more", {})
    return write(root, [value / 100 for value in perplexities], more=columns, metrics=LISTED, **keys)


def test_a_log_that_lists_no_metrics_has_the_usual_ones(tmp_path):
    assert metrics_of(read_log(write(tmp_path, [0.5]))) == USUAL_METRICS
    assert metrics_of(read_log(language_run(tmp_path, [9.0]))) == LISTED


def test_a_report_ranks_by_the_first_listed_metric_in_its_own_direction(tmp_path):
    for lr, perplexities in {0.01: [90.0, 50.0], 0.1: [40.0, 20.0], 1.0: [60.0, 30.0]}.items():
        language_run(tmp_path, perplexities, lr=lr)
    row = report(tmp_path)[0]["dense"]
    assert [row[key] for key in ("metric", "algorithm.lr", "mean", "target")] == ["ppl", 0.1, 20, 20]
    assert report(tmp_path, "--target", "45")[0]["dense"]["rounds_to_target"] == 2
    assert report(tmp_path, "--metric", "nll")[0]["dense"]["mean"] == pytest.approx(math.log(20))
    assert report(tmp_path, "--best", "max")[0]["dense"]["mean"] == 50
    assert report(tmp_path, "--metric", "top1_accuracy")[0]["dense"]["mean"] == 0.5
    assert "To test perplexity 20.00" in command("report", tmp_path, "--no-write")


def test_a_listed_metric_keeps_its_direction_on_the_validation_set(tmp_path):
    for lr, test, validation in [(0.1, 20.0, 35.0), (1.0, 30.0, 25.0)]:
        language_run(tmp_path, [test], lr=lr, more={"validation_ppl": [validation], "other": [1.0]})
    assert report(tmp_path)[0]["dense"]["mean"] == 30
    assert report(tmp_path, "--metric", "validation_ppl")[0]["dense"]["mean"] == 25
    with pytest.raises(ConfigError, match="--best max or --best min"):
        report(tmp_path, "--metric", "other")


def test_the_last_listed_metric_is_the_loss_that_shows_divergence(tmp_path):
    language_run(tmp_path, [20.0], more={"nll": [math.inf]})
    assert [run.status for run in read_runs([tmp_path])] == ["diverged"]


def test_one_runs_loss_does_not_outrank_anothers_headline(tmp_path):
    write(tmp_path, [0.5], more={"nll": [1.0]}, metrics=LISTED[-1:])
    language_run(tmp_path, [20.0], seed=1)
    assert comparison.compare(read_runs([tmp_path])).metric.name == "ppl"


def test_a_row_is_written_as_its_headline_and_its_loss():
    row = {"nll": 3.0, "hits": 0.25, "ppl": 20.0}
    assert summary.scores(row, metrics=LISTED) == "perplexity 20.00  log loss 3.000"
    assert summary.scores(row, brief=True, metrics=LISTED) == "perplexity 20.00"
    usual = {"cross_entropy_loss": 0.5, "top5_accuracy": 1.0, "top1_accuracy": 0.75}
    assert summary.scores(usual, metrics=USUAL_METRICS) == "accuracy 75.00%  loss 0.5000"
    assert summary.scores(usual, brief=True, metrics=USUAL_METRICS) == "75.00%"
    assert summary.scores({"loss": None}, metrics=USUAL_METRICS) == "loss nan"


def test_the_summary_the_timing_and_the_figures_follow_the_listed_metrics(tmp_path):
    data = {"name": "synthetic", "shape": [8], "examples": 64, "test_examples": 32}
    log = run({"rounds": 6, "eval_every": 2, "model": "logreg", "data": data}, out=tmp_path / "a", procs=1)
    tested = {"round": [2, 4, 6], "examples": [32] * 3, "ppl": [40.0, 20.0, 25.0], "nll": [3.7, 3.0, 3.2]}
    with closing(LogWriter(log.folder)) as writer:
        writer.set(metrics=json.dumps(list(map(asdict, LISTED))))
        writer.append({"eval": tested | {"hits": [0.1, 0.2, 0.3], "mine": [1.0] * 3}}, replace=True)

    text = summary.text(summary.summarise(read_log(log.folder)))
    assert re.search(r"test +perplexity 25.00  log loss 3.200  .*hit rate 30.00%  mine 1.000", text)
    target = json.loads(command("timing", log.folder, "--json"))["target"]
    assert [target[key] for key in ("metric", "value", "rounds")] == ["ppl", 20, 4]
    assert "Time to hits 15.00%" in command("timing", log.folder, "--metric", "hits", "--target", "15%")
    command("report", log.folder)
    page = (log.folder / "report.html").read_text("utf-8")
    assert "Test perplexity against rounds" in page and "Test log loss against rounds" in page
