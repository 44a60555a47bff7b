"""The key `keep_best`: the model as it was at its best evaluation."""

import math
from collections.abc import Mapping
from typing import Any

from torch import nn

from gradwire.storage.table import Rows
from gradwire.task.dispatcher import Dispatcher
from gradwire.task.flat import as_state_dict, on_cpu

SCOPE = "best"  # of the server's state, where checkpoints find it. A plugin's scope starts with "/"


def consider(
    server_state: dict[str, dict[str, Any]], evaluation: Mapping[str, list[Any]], dispatcher: Dispatcher
) -> Rows:
    """Keep the model if this evaluation beats all before, and then give it as a row of the table `best`.

    The higher top-1 accuracy wins, and then the lower loss: on the validation set, if there is one.
    """
    state = server_state.setdefault(SCOPE, {})
    prefix = "validation_" if "validation_examples" in evaluation else ""
    accuracy = evaluation.get(f"{prefix}top1_accuracy", [0.0])[0]
    score = [float(accuracy), -float(evaluation[prefix + dispatcher.loss_name][0])]
    if not all(map(math.isfinite, score)) or (state and score <= state["score"]):
        return {}
    state.update(score=score, model=dict(dispatcher.state_dict()))
    return {"best": dict(evaluation)}


def products(server_state: Mapping[str, Mapping[str, Any]], module: nn.Module) -> dict[str, object]:
    """`best.pt`, if a model has been kept."""
    if not (state := server_state.get(SCOPE)):
        return {}
    return {"best.pt": as_state_dict(module, on_cpu(state["model"]))}
