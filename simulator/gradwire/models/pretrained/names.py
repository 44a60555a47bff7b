"""Other libraries' names for a model's tensors, turned into torchvision's."""

import re
from collections.abc import Collection

import torch

from gradwire.models.pretrained.weights import State

_PREFIXES = ("module.", "_orig_mod.", "model.")  # from DistributedDataParallel, torch.compile and Lightning

_VIT = {
    r"^vit\.": "",
    r"^embeddings\.cls_token": "class_token",
    r"^embeddings\.position_embeddings": "encoder.pos_embedding",
    r"^embeddings\.patch_embeddings\.projection": "conv_proj",
    r"^encoder\.layer\.": "encoder.layers.encoder_layer_",
    r"layernorm_before": "ln_1",
    r"layernorm_after": "ln_2",
    r"attention\.attention\.query\.": "self_attention.in_proj_",
    r"attention\.output\.dense": "self_attention.out_proj",
    r"intermediate\.dense": "mlp.0",
    r"output\.dense": "mlp.3",
    r"^layernorm": "encoder.ln",
    r"^classifier": "heads.head",
}
_RESNET = {
    r"^resnet\.": "",
    r"^embedder\.embedder\.convolution": "conv1",
    r"^embedder\.embedder\.normalization": "bn1",
    **{rf"^encoder\.stages\.{n}\.layers": f"layer{n + 1}" for n in range(4)},
    **{rf"layer\.{n}\.convolution": f"conv{n + 1}" for n in range(3)},
    **{rf"layer\.{n}\.normalization": f"bn{n + 1}" for n in range(3)},
    r"shortcut\.convolution": "downsample.0",
    r"shortcut\.normalization": "downsample.1",
    r"^classifier\.1": "fc",
}
# torchvision's own files for these are older than its code.
_OLD = {
    r"(denselayer\d+\.(?:norm|conv))\.([12])\.": r"\1\2.",
    r"mlp\.linear_1\.": "mlp.0.",
    r"mlp\.linear_2\.": "mlp.3.",
}
_UNUSED = ("aux1.", "aux2.", "AuxLogits.", "pooler.")  # side outputs, which the built-in models leave out


def translated(state: State, own: Collection[str]) -> State:
    """Rename the tensors of `state` to the names in `own`, as far as that is possible."""
    for _ in _PREFIXES:
        for prefix in _PREFIXES:
            if all(name.startswith(prefix) for name in state) and not any(name in own for name in state):
                state = {name.removeprefix(prefix): tensor for name, tensor in state.items()}
    rules = _OLD
    if "class_token" in own and any(name.endswith("embeddings.cls_token") for name in state):
        state, rules = _with_fused_attention(state), _VIT
    elif any("embedder.embedder." in name for name in state):
        rules = _RESNET
    state = {name if name in own else _renamed(name, rules): tensor for name, tensor in state.items()}
    return {name: tensor for name, tensor in state.items() if name in own or not name.startswith(_UNUSED)}


def _renamed(name: str, rules: dict[str, str]) -> str:
    for pattern, replacement in rules.items():
        name = re.sub(pattern, replacement, name)
    return name


def _with_fused_attention(state: State) -> State:
    """Each layer's query, key and value as one tensor, under the query's name."""
    fused = dict(state)
    for name in state:
        parts = [name.replace(".query.", f".{part}.") for part in ("query", "key", "value")]
        if ".query." in name and all(part in state for part in parts):
            fused[name] = torch.cat([fused.pop(part) for part in parts])
    return fused
