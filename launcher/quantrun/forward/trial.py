"""Before a job starts, the model is checked against its own forward pass in transformers.

A model with a family record is tried in miniature: every setting of its config stays, its widths shrink, and its
weights are random. That reads nothing of the model, and takes about as long for any size.
"""

import copy
import json
import tempfile
from collections.abc import Collection
from dataclasses import replace
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from typing import Any, cast

import torch
import transformers
from torch import nn

from quantrun.config.job import ModelSection
from quantrun.distributed.collectives import Mesh
from quantrun.distributed.layout import Layout
from quantrun.errors import Refusal, first_line
from quantrun.formats.sources import find_model, open_source
from quantrun.forward.build import check_tensors, empty_model, surplus_tensors
from quantrun.forward.embedding import BatchPositions, Embedder
from quantrun.forward.generic_trial import Use, is_near, try_generic_path
from quantrun.forward.stage import Head, Stage
from quantrun.models.auto import transformers_config
from quantrun.models.families import LinearGroup
from quantrun.models.source import Source
from quantrun.models.weights import HOST, WeightReader
from quantrun.process.activity import Activity
from quantrun.quant.algorithms import Candidate

_HEADS, _WIDTH, _VOCABULARY = 2, 32, 64
_LONG, _SHORT = 9, 4
_WIDTH_KEYS = ("intermediate_size", "intermediate_size_mlp", "moe_intermediate_size", "n_inner")


def tried_model(source: Source, candidates: Collection[Candidate], dtype: str, use: Use) -> Source:
    """Run the trial, and return the source with what it has shown. `dtype` is that of the evaluation."""
    family = source.architecture.family
    if family.is_generic:
        family = try_generic_path(source, candidates, dtype, use)
    else:
        check_tensors(source, model := empty_model(source))
        source = replace(source, surplus=surplus_tensors(source, model))
        if use != "not run":
            family = replace(family, looks_ahead=_looks_ahead(source))
    return replace(source, architecture=replace(source.architecture, family=family))


def _looks_ahead(source: Source) -> bool:
    """Whether padding changes a sample's result. Refuses a model whose logits are not transformers' even without it."""
    family = source.architecture.family
    try:
        agrees_alone, agrees_padded = _agreement(json.dumps(_miniature_config(source)), family.attention_kernel)
        problem = "" if agrees_alone else "gives other logits than transformers does"
    except Exception as error:  # transformers' code can raise anything.
        problem = f"fails with {type(error).__name__}: {first_line(error):.300}"
    if problem:
        raise Refusal(
            f"the config in {source.folder} has a setting that quantrun does not follow for {family.name} models: run "
            f"a layer at a time on a few tokens, the model {problem}."
        )
    return not agrees_padded


def _miniature_config(source: Source) -> dict[str, Any]:
    architecture, config = source.architecture, copy.deepcopy(transformers_config(source))
    text = config.get_text_config()
    hidden = _HEADS * architecture.head_dim
    sizes = {
        **dict.fromkeys(_WIDTH_KEYS, _WIDTH),
        "hidden_size": hidden,
        "num_attention_heads": _HEADS,
        "num_key_value_heads": 1 if architecture.kv_heads < architecture.heads else _HEADS,
        "vocab_size": _VOCABULARY,
        "initializer_range": hidden**-0.5,
    }
    if experts := architecture.family.experts:
        sizes |= dict.fromkeys(experts.count_keys, min(architecture.experts, architecture.experts_per_token + 2))
    for key, size in sizes.items():
        if hasattr(text, key):
            setattr(text, key, size)
    for part in (config, text):
        part.update({key: None for key in ("pad_token_id", "bos_token_id", "eos_token_id") if hasattr(part, key)})
    if tower := getattr(config, "vision_config", None):
        tower.update({key: 1 for key in ("depth", "num_hidden_layers") if hasattr(tower, key)})
    settings = config.to_dict() | {"architectures": [architecture.family.architecture]}
    return {key: value for key, value in settings.items() if key not in ("quantization_config", "_name_or_path")}


@cache
@torch.no_grad()
def _agreement(settings: str, attention_kernel: str) -> tuple[bool, bool]:
    """Whether quantrun's logits are the model's own: for a sample without padding, and for a padded one."""
    config: Any = transformers.AutoConfig.for_model(**json.loads(settings))
    with torch.random.fork_rng(devices=[]), tempfile.TemporaryDirectory() as folder:
        torch.default_generator.manual_seed(0)
        kind = getattr(transformers, config.architectures[0])
        model = kind._from_config(config, attn_implementation=attention_kernel, dtype=torch.float32).eval()
        # At their initial zeros and ones, a dropped bias or norm would go unnoticed.
        for vector in (parameter for parameter in model.parameters() if parameter.dim() == 1):
            vector.add_(torch.randn_like(vector), alpha=0.1)
        tokens = torch.randint(_VOCABULARY, (2, _LONG))
        long, short = (model(input_ids=ids[None], use_cache=False).logits[0] for ids in (tokens[0], tokens[1, :_SHORT]))
        logits = _logits_by_layer(_saved(model, Path(folder)), tokens)
    return is_near(logits[0], long), is_near(logits[1, :_SHORT], short)


def _saved(model: Any, folder: Path) -> WeightReader:
    shows_progress = transformers.logging.is_progress_bar_enabled()
    transformers.logging.disable_progress_bar()
    try:
        model.save_pretrained(folder)
    finally:
        if shows_progress:
            transformers.logging.enable_progress_bar()
    section = ModelSection(source=str(folder), dtype="float32")
    return WeightReader(open_source(section, find_model(section)))


def _logits_by_layer(reader: WeightReader, tokens: torch.Tensor) -> torch.Tensor:
    """Compute the logits a layer at a time, as a job on one rank does.

    What follows the second sample's first tokens stands for padding.
    """
    position = SimpleNamespace(tp_rank=0)
    mesh = SimpleNamespace(layout=Layout(1, 1, 1), position=position, device=HOST, tp_all_reduce=lambda sums: sums)
    embedder = Embedder(reader, HOST, torch.float32, trust_remote_code=False)
    stage = _StageWithoutGroups(reader, cast(Mesh, mesh), torch.float32)
    hidden = torch.stack([embedder.rows(ids) for ids in tokens.tolist()])
    embedder.unload()
    for layer in range(reader.source.architecture.layers):
        stage.load(range(layer, layer + 1), Activity())
        hidden = stage.forward(hidden, BatchPositions())
        stage.unload()
    return Head(reader, HOST, torch.float32)(hidden, tokens)


class _StageWithoutGroups(Stage):
    """A stage that keeps plain linears, since Megatron's need process groups that are made after the trial."""

    def _load_linear(self, index: int, path: str, group: LinearGroup, empty: nn.Module) -> nn.Module:
        """Keep the empty linear. `_load_layer` then reads its weights with those of the norms."""
        return empty
