"""Fetching the files of a hub model: the config first, so that a bad job downloads no weights.

The hub client is imported late: it takes a third of the second in which a local job is refused.
"""

import glob
import sys
from contextlib import nullcontext
from functools import partial
from pathlib import Path, PurePosixPath

from quantrun.errors import Refusal, first_line
from quantrun.hub_errors import describe_answer, patiently
from quantrun.job import ModelSection
from quantrun.sources.headers import FROM_SAFETENSORS, WEIGHT_ENTRY_POINTS, StoredTensor, entry_point, shard_names
from quantrun.sources.side_files import has_vocabulary, is_of_a_module, may_be_side_file


def fetch_config(model: ModelSection) -> tuple[Path, str]:
    """The model's folder in the cache, and the commit that its revision stands for."""
    snapshot = _download(model, model.revision, ["config.json"], quiet=True)
    return snapshot / _subfolder(model), snapshot.name


def fetch_tokenizer(name: str, model: ModelSection) -> Path:
    """The side files of another repository than the model's."""
    own = ModelSection(source=name, cache_dir=model.cache_dir, offline=model.offline)
    snapshot = _download(own, None, ["tokenizer_config.json"], quiet=True)
    if (unlisted := fetch_files(own, snapshot.name, snapshot, with_weights=False)) and not has_vocabulary(snapshot):
        raise Refusal(unlisted)
    return snapshot


def fetch_files(model: ModelSection, commit: str, folder: Path, with_weights: bool = True) -> str | None:
    """Fetch the side files and one set of weights; repositories often hold several. Returns any warning."""
    from huggingface_hub import is_offline_mode, list_repo_files

    if model.offline or is_offline_mode():
        return None
    try:
        listed = map(PurePosixPath, patiently(lambda: list_repo_files(model.source, revision=commit)))
    except Exception as error:
        return f"Using only the cached files of {model.source}, since the hub did not list them: {first_line(error)}"
    names = [str(path.relative_to(_subfolder(model))) for path in listed if path.is_relative_to(_subfolder(model))]

    def fetch(wanted: list[str]) -> None:
        if missing := [name for name in wanted if not (folder / name).exists()]:
            _download(model, commit, missing, quiet=not sys.stderr.isatty())

    entry = [name for name in WEIGHT_ENTRY_POINTS if name in names and with_weights][:1]
    fetch([*filter(may_be_side_file, names), *entry])
    fetch([name for name in names if with_weights and "/" in name and is_of_a_module(name, folder)])
    if entry and entry[0].endswith(".json"):
        fetch(shard_names(folder / entry[0]))
    return None


def is_cached(folder: Path) -> bool:
    entry = entry_point(folder)
    return entry is not None and (
        entry.suffix != ".json" or all((folder / name).exists() for name in shard_names(entry))
    )


def fetch_headers(model: ModelSection, commit: str, folder: Path) -> dict[str, StoredTensor] | None:
    """By range requests, which not every mirror answers, and only for safetensors at the top of a repository."""
    from huggingface_hub import get_safetensors_metadata, is_offline_mode
    from huggingface_hub.utils.tqdm import disable_progress_bars

    if model.offline or is_offline_mode():
        raise Refusal(f"the weights of {model.source} are not in the hub cache, and the hub is set to be offline.")
    if model.subfolder:
        return None
    try:
        with disable_progress_bars():
            files = patiently(lambda: get_safetensors_metadata(model.source, revision=commit)).files_metadata
        return {
            name: StoredTensor(FROM_SAFETENSORS[tensor.dtype], tuple(tensor.shape), folder / file)
            for file, header in files.items()
            for name, tensor in header.tensors.items()
        }
    except Exception:  # The hub client passes on the errors of whichever HTTP library it uses.
        return None


def cache_folder(model: ModelSection) -> str:
    from huggingface_hub.constants import HF_HUB_CACHE

    return model.cache_dir or HF_HUB_CACHE


def _subfolder(model: ModelSection) -> PurePosixPath:
    return PurePosixPath((model.subfolder or "").strip("/"))


def _download(model: ModelSection, revision: str | None, names: list[str], quiet: bool) -> Path:
    from huggingface_hub import errors, snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    try:
        with disable_progress_bars() if quiet else nullcontext():
            download = partial(
                snapshot_download,
                model.source,
                revision=revision,
                cache_dir=model.cache_dir,
                local_files_only=model.offline,
                allow_patterns=[glob.escape(str(_subfolder(model) / name)) for name in names],
            )
            return Path(patiently(download))
    except errors.GatedRepoError:
        reason = "the hub model is gated. Accept its terms, then run 'hf auth login' or set HF_TOKEN"
    except errors.RevisionNotFoundError:
        reason = f"the hub model has no revision '{revision}'"
    except errors.RepositoryNotFoundError:
        reason = "the hub has no such model. If it is private, run 'hf auth login' or set HF_TOKEN"
    except errors.LocalEntryNotFoundError as error:
        cause = "model.offline is set" if model.offline else describe_answer(error) or "the hub cannot be reached"
        reason = f"it is not in the hub cache, and {cause}"
    except Exception as error:  # The hub client passes on the errors of whichever HTTP library it uses.
        reason = describe_answer(error) or f"fetching it from the hub failed: {first_line(error).rstrip('.')}"
    raise Refusal(f"cannot find the model '{model.source}': there is no such folder, and {reason}.")
