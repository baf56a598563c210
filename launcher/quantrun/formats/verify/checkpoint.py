"""`quantrun verify`: every check of a checkpoint, from its files to its values."""

import math
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import torch

from quantrun.errors import Refusal, first_line
from quantrun.formats.nemo.chunks import DamagedChunk
from quantrun.formats.nemo.locating import is_nemo
from quantrun.formats.nemo.read import open_nemo
from quantrun.formats.nemo.settings import as_nemo_keeps
from quantrun.formats.registry import config_reader_of, detect_format
from quantrun.formats.trtllm.read import open_ranks, trtllm_as_hub_config, trtllm_views
from quantrun.formats.verify.copies import MAY_DIFFER, check_copies, check_tower
from quantrun.formats.verify.encoding import Declared
from quantrun.formats.verify.files import Findings, Tensors, Unreadable, check_side_files, open_indexed, read_document
from quantrun.formats.verify.nearness import Comparison, check_plausible
from quantrun.formats.verify.structure import check_groups, check_scales, check_tensors
from quantrun.formats.verify.views import View, architecture_of, hub_style_view
from quantrun.models.aliases import as_matrices
from quantrun.models.architecture import FURTHER_NUMERICS, Architecture, read_numerics, text_config
from quantrun.models.side_files import side_files_in
from quantrun.models.source import Source
from quantrun.models.weights import WeightReader

# A view for each serving rank, and the architecture, which is None for an unknown family.
Opened = tuple[list[View], Architecture | None]


def verify_checkpoint(folder: Path, source: Source | None = None, every_row: bool = True) -> Findings:
    """Check a checkpoint, against its `source` if one is given, and return the faults and warnings.

    Without `every_row`, only a sample of each matrix's rows is compared with the source. All else is checked in full.
    """
    findings = Findings()
    try:
        with torch.inference_mode():
            views, architecture = open_checkpoint(folder, source, findings)
            if architecture:
                _check_values(views, architecture, source, every_row, findings)
    except DamagedChunk as error:
        findings.fault("the checkpoint", f"cannot be restored: {str(error).rstrip('.')}")
    except Unreadable as error:
        findings.faults.append(error.fault)
    return findings


def open_checkpoint(folder: Path, source: Source | None, findings: Findings) -> Opened:
    """Open a checkpoint and run all checks but those of the weights' values.

    The views are safe to read if `findings` then has no fault.
    """
    return (_open_nemo if is_nemo(folder) else _open)(folder, source, findings)


@contextmanager
def _reading_config() -> Iterator[None]:
    """Turn the errors that a malformed config causes into an `Unreadable` fault."""
    try:
        yield
    except (KeyError, TypeError, ValueError, AttributeError, IndexError, ZeroDivisionError, re.error) as error:
        reason = f"it lacks the key {error}" if isinstance(error, KeyError) else first_line(error)
        raise Unreadable("the config", f"cannot be read as a server would: {reason}") from None


def _open(folder: Path, source: Source | None, findings: Findings) -> Opened:
    """Open a checkpoint in any format but `nemo`."""
    config = read_document(folder / "config.json")
    findings.format = detect_format(folder, config)
    is_trtllm = findings.format == "trtllm"
    check_side_files(side_files_in(folder), source.side_files() if source else None, findings)
    with _reading_config():
        files = open_ranks(folder, config) if is_trtllm else [open_indexed(folder, findings)]
        hub_config = trtllm_as_hub_config(config) if is_trtllm else config
        try:
            architecture = architecture_of(hub_config, folder)
        except Refusal as error:
            raise Unreadable("config.json", f"describes no model: {str(error).rstrip('.')}") from None
    for tensors in files:
        findings.tensors += len(tensors.stored)
        check_scales(tensors, source.tensors if source else (), findings)
    if architecture is None and source and source.architecture.family.is_generic and not is_trtllm:
        return _open_generic(folder, config, files[0], source, findings)
    if architecture is None:
        findings.warnings.append(
            f"the family {hub_config.get('model_type')!r:.60} is unknown, so only files and scales were checked."
        )
        return [], None
    # This comes before anything is sized by the config's layer count, which may be absurd.
    if architecture.layers > findings.tensors:
        raise Unreadable("config.json", f"has {architecture.layers} layers, but there are {findings.tensors} tensors")
    with _reading_config():
        if is_trtllm:
            views = trtllm_views(files, config, architecture)
        else:
            declared = config_reader_of(findings.format)(folder, config, findings)
            views = [hub_style_view(_as_matrices(files[0], architecture), architecture, declared)]
        for view in views:
            others = check_tensors(view, findings)
            tower = set(filter(architecture.family.is_of_vision, others))
            _check_strays(others - tower, view.tensors, source, findings)
            if architecture.family.vision:
                check_tower(tower, view.tensors, declared, architecture.family, source, findings)
    if source:
        _check_same_model(hub_config, architecture, source, is_trtllm, findings)
        shared = source.text_config.keys() & text_config(hub_config).keys()
        _check_same_settings(text_config(hub_config), source, shared & {*FURTHER_NUMERICS}, findings)
    elif is_trtllm and "rotary_base" not in config:
        findings.warnings.append("config.json has no rotary_base, so the engine takes 10000.")
    return views, architecture


def _open_generic(folder: Path, config: dict[str, Any], tensors: Tensors, source: Source, findings: Findings) -> Opened:
    """Open the checkpoint of a model without a family record, by the source's architecture."""
    with _reading_config():
        declared = config_reader_of(str(findings.format))(folder, config, findings)
        view = hub_style_view(tensors, source.architecture, declared)
        others = check_tensors(view, findings)
    _check_strays(check_copies(others, tensors, source, findings), tensors, source, findings)
    # It is not known which config keys change the model's output, so all of the source's are compared.
    _check_same_settings(text_config(config), source, source.text_config.keys() - MAY_DIFFER, findings)
    return [view], source.architecture


def _as_matrices(tensors: Tensors, architecture: Architecture) -> Tensors:
    try:
        return replace(tensors, stored=as_matrices(tensors.stored, architecture))
    except Refusal as error:
        raise Unreadable("the checkpoint", f"cannot be loaded: {str(error).rstrip('.')}") from None


def _open_nemo(folder: Path, source: Source | None, findings: Findings) -> Opened:
    findings.format = "nemo"
    with _reading_config():
        model, view = open_nemo(folder, findings)
    findings.tensors = len(model.index.tensors) if model.index else 0
    check_side_files(model.side_files(), source.side_files() if source else None, findings)
    others, family = check_tensors(view, findings), model.architecture.family
    if source:
        kept = replace(source, config=as_nemo_keeps(source.config))
        _check_same_model(model.config, model.architecture, kept, False, findings)
    if family.vision:
        check_tower(set(filter(family.is_of_vision, others)), view.tensors, Declared(), family, source, findings)
    return [view], model.architecture


def _check_values(
    views: list[View], architecture: Architecture, source: Source | None, every_row: bool, findings: Findings
) -> None:
    checks: list[Callable[[View], None]] = [
        lambda view: check_groups(view, architecture, findings),
        lambda view: (
            Comparison(view, WeightReader(source), findings, every_row).run()
            if source
            else check_plausible(view, findings)
        ),
    ]
    # Each step relies on those before it.
    for check in checks:
        for view in views if not findings.faults else ():
            check(view)


def _check_strays(names: set[str], tensors: Tensors, source: Source | None, findings: Findings) -> None:
    """Report stored tensors that the model has no place for. One that the source has too is only a warning."""
    for name in sorted(names):
        if source and name in source.tensors:
            findings.warnings.append(
                f"{name} came from the source, and is no parameter of the model. vLLM refuses such."
            )
        else:
            findings.fault(tensors.subject(name), "is stored, but the config gives it no place in the model")


def _report_setting(key: str, stated: Any, original: Any, findings: Findings) -> None:
    findings.fault("config.json", f"gives {stated!r:.200} for {key}, where the source has {original!r:.200}")


def _check_same_settings(config: dict[str, Any], source: Source, keys: set[str], findings: Findings) -> None:
    for key in sorted(keys):
        if config.get(key) != source.text_config[key]:
            _report_setting(key, config.get(key), source.text_config[key], findings)


def _check_same_model(
    config: dict[str, Any], architecture: Architecture, source: Source, is_trtllm: bool, findings: Findings
) -> None:
    """Report each size or numeric setting in which the checkpoint's config differs from the source's."""
    original = source.architecture
    # Tying shows in the comparison of the head, and rank files may pad the vocabulary.
    stated = replace(
        architecture,
        tied=original.tied,
        max_positions=original.max_positions,
        other_parameters=original.other_parameters,
    )
    if is_trtllm:
        stated = replace(stated, vocabulary=min(stated.vocabulary, original.vocabulary))
    settings, source_settings = (
        {**{f.name: getattr(a, f.name) for f in fields(a)}, "family": a.family.name, **read_numerics(c)._asdict()}
        for a, c in ((stated, config), (original, source.config))
    )
    for key, value in settings.items():
        is_close = (
            isinstance(value, float)
            and isinstance(source_settings[key], float)
            and math.isclose(value, source_settings[key], rel_tol=1e-6)
        )
        if value != source_settings[key] and not is_close:
            _report_setting(key, value, source_settings[key], findings)
    if architecture.tied and not original.tied:
        findings.fault("config.json", "ties the head to the embedding, and the source does not")
