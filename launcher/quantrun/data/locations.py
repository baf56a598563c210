"""What `data.source` stands for: files, or a dataset that `datasets` opens. Imports neither that nor torch."""

import glob
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from quantrun.config.job import DataSection, DataSource, Job
from quantrun.data.text_files import opened_bytes
from quantrun.errors import Refusal
from quantrun.units import counted

DEFAULT_TEXT, DEFAULT_IMAGES = "cnn_dailymail", "flickr30k"
NAMED_DATASETS: dict[str, dict[str, Any]] = {
    "cnn_dailymail": {"source": "abisee/cnn_dailymail", "config": "3.0.0", "split": "train", "column": "article"},
    "wikitext": {"source": "Salesforce/wikitext", "config": "wikitext-103-raw-v1", "split": "train", "packing": True},
    "pileval": {"source": "mit-han-lab/pile-val-backup", "split": "validation"},
    "ultrachat": {"source": "HuggingFaceH4/ultrachat_200k", "split": "train_sft"},
    "flickr30k": {"source": "lmms-lab-encoder/flickr30k", "split": "test", "shape": "images"},
}
DEMO_CORPUS = "demo_corpus"
LOCAL_ALTERNATIVES = (
    "Local data needs no network: pass --data with a text, JSON, JSON Lines, CSV or Parquet file, or with a folder. "
    "For offline nodes, 'quantrun submit --prefetch' stores the samples beforehand."
)
COMPRESSION_SUFFIXES = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz")
JSON_SUFFIXES, TABLE_SUFFIXES = (".json", ".jsonl", ".ndjson"), (".csv", ".tsv", ".tab")
IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".avif")
RECORD_SUFFIXES = (*JSON_SUFFIXES, *TABLE_SUFFIXES, ".parquet")
_DATA_SUFFIXES = (*RECORD_SUFFIXES, ".txt", ".text", ".md", ".raw", ".tokens")
_NOT_DATA = re.compile(
    r"(readme|changelog|licen[cs]e|copying|notice|dataset_infos?)(\.\w+)?|config\.json", re.IGNORECASE
)
_MANIFEST = re.compile(r"(manifest|index|meta(data)?|info|package(-lock)?)\.(jsonl?|csv|tsv)", re.IGNORECASE)
# Beside other data, text of under this size is taken for a note about that data.
_NOTE_BYTES = 4096
_IMAGE_NAME = re.compile(b"|".join(re.escape(suffix.encode()) for suffix in IMAGE_SUFFIXES), re.IGNORECASE)
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_DECLARES_SPLITS = re.compile(rb"^(configs|dataset_info):", re.MULTILINE)


@dataclass(frozen=True)
class Location:
    """A resolved data source: how it is opened, and which files it has."""

    # "saved" is a folder of `save_to_disk`, and "repository" one that is laid out like a hub dataset.
    kind: Literal["files", "saved", "repository", "hub"]
    # The source's settings, with the defaults of a named dataset filled in.
    settings: DataSource
    files: tuple[Path, ...] = ()
    # A folder's files and linked folders that are not read, for a warning.
    passed_over: tuple[Path, ...] = ()


def sources_of(data: DataSection, takes_images: bool = False) -> list[DataSource]:
    """The section's one source, or the parts of its mix. A part inherits the settings that it leaves out."""
    shared = data.model_dump(include=set(DataSource.model_fields), exclude_none=True)
    if not data.mix:
        return [DataSource(**{"source": DEFAULT_IMAGES if takes_images else DEFAULT_TEXT, **shared})]
    return [DataSource(**shared | part.model_dump(exclude={"weight"}, exclude_none=True)) for part in data.mix]


def sources_of_job(job: Job) -> list[DataSource]:
    """The sources of the calibration data and of any separate evaluation data."""
    return [*sources_of(job.data), *(sources_of(job.evaluation_data) if job.evaluation_data else ())]


def suffix_of(path: Path) -> str:
    """The file's suffix in lower case, ignoring any compression: ".jsonl" for a.jsonl.gz."""
    return (path.with_suffix("") if path.suffix.lower() in COMPRESSION_SUFFIXES else path).suffix.lower()


def is_local(source: str) -> bool:
    """Whether the source is a local path and not a hub dataset.

    A missing file is not looked for on the hub, if its suffix or its folder shows that it is meant as a file.
    """
    path = Path(source).expanduser()
    if source in NAMED_DATASETS or not _HUB_NAME.fullmatch(source):
        return source not in NAMED_DATASETS or path.exists()
    return Path(path.parts[0]).is_dir() or suffix_of(path) in (*_DATA_SUFFIXES, *IMAGE_SUFFIXES)


def is_bundled(source: str) -> bool:
    """Whether the source is the demo corpus that comes with quantrun.

    That stays a name in a saved job, since the package lies elsewhere in another environment.
    """
    return source == DEMO_CORPUS and not Path(source).exists()


def local_path(source: str) -> Path:
    return Path(__file__).with_name("demo-corpus.txt") if is_bundled(source) else Path(source).expanduser().absolute()


def local_root(source: str) -> Path:
    """The file or folder itself, or the folder in which a glob starts."""
    path = local_path(source)
    return path if path.exists() else next(part for part in (path, *path.parents) if not glob.has_magic(str(part)))


def locate(settings: DataSource) -> Location:
    """Resolve a source to its files or its dataset, and refuse settings that do not apply to it. Needs no network."""
    source = settings.source or DEFAULT_TEXT
    if not is_local(source):
        given = settings.model_dump(exclude={"source"}, exclude_none=True)
        named = NAMED_DATASETS.get(source, {"source": source})
        if given.get("split", "").startswith("["):
            given["split"] = named.get("split", "") + given["split"]
        return Location("hub", DataSource(**named | given))
    path = local_path(source)
    if settings.revision:
        raise Refusal(f"data.revision applies to hub datasets, but {path} is local. Leave it out.")
    if (path / "state.json").exists() or (path / "dataset_dict.json").exists():
        return Location("saved", settings)
    names_a_split = not (settings.split or "[").startswith("[")
    if path.is_dir() and (settings.config or names_a_split or _has_dataset_card(path)):
        return Location("repository", settings)
    if settings.config or (names_a_split and not re.match(r"train(\[|$)", settings.split or "")):
        raise Refusal(f"{path} has neither configs nor splits. A part of it is chosen as in data.split=[:512].")
    return _files(path, settings)


def _has_dataset_card(folder: Path) -> bool:
    return (folder / "README.md").is_file() and bool(_DECLARES_SPLITS.search((folder / "README.md").read_bytes()))


def _files(path: Path, settings: DataSource) -> Location:
    """Locate the data files of a path that is a file, a folder or a glob."""
    if path.is_file():
        return Location("files", settings, (path,))
    if path.exists() and not path.is_dir():
        raise Refusal(f"{path} is not a regular file, and calibration data is read more than once. Save it first.")
    root = local_root(str(path))
    if path.is_dir():
        found = [file for file in path.rglob("*") if not _NOT_DATA.fullmatch(file.name)]
    elif root != path:
        found = list(root.glob(str(path.relative_to(root))))
    else:
        raise Refusal(f"the data file {path} does not exist. A hub dataset is named as owner/name.")
    is_visible = re.compile(r"(?!\.|__MACOSX|~\$)").match
    found = sorted(file for file in found if all(map(is_visible, file.relative_to(root).parts)))
    if dangling := next((file for file in found if not file.exists() and suffix_of(file) in _DATA_SUFFIXES), None):
        raise Refusal(f"{dangling} is a link to a file that does not exist.")
    linked = [file for file in found if path.is_dir() and file.is_symlink() and file.is_dir()]
    found = [file for file in found if file.is_file()]
    kept = found
    if path.is_dir():
        kept = _data_of_folder(path, found)
        found = [file for file in found if suffix_of(file) not in IMAGE_SUFFIXES]
    if not kept:
        if linked:
            raise Refusal(
                f"{path} holds only links to folders, such as {linked[0].name!r}. A glob can name their files."
            )
        raise Refusal(f"{path} holds no data files." if path.is_dir() else f"no file matches {path}.")
    return Location("files", settings, tuple(kept), tuple(sorted({*found, *linked} - {*kept})))


def _data_of_folder(folder: Path, files: list[Path]) -> list[Path]:
    """The files to read: the folder's records and texts, or else its images. Refuses if either could be meant."""
    images = [file for file in files if suffix_of(file) in IMAGE_SUFFIXES]
    records = [file for file in files if suffix_of(file) in RECORD_SUFFIXES]
    pictured = {image.with_suffix("") for image in images}
    texts = [file for file in files if suffix_of(file) in {*_DATA_SUFFIXES} - {*RECORD_SUFFIXES}]
    # A short text with an image's name is its caption.
    texts = [file for file in texts if file.with_suffix("") not in pictured or _size([file]) >= _NOTE_BYTES]
    manifests = [file for file in records if _MANIFEST.fullmatch(file.name) and not (images and _may_name_images(file))]
    described = [file for file in records if file not in manifests]
    if _size([*texts, *described]) > max(_NOTE_BYTES, _size(manifests)):
        records = described
    if images and any(map(_may_name_images, records)):
        if _size(texts) > max(_NOTE_BYTES, _size(records)):
            raise _unclear(folder, texts, records)
        return records
    if records and (markdown := [file for file in texts if suffix_of(file) == ".md"]):
        # Markdown beside records describes them, unless there is far more of it.
        if _size(markdown) > max(_NOTE_BYTES, 2 * _size(records)):
            raise _unclear(folder, markdown, records)
        texts = [file for file in texts if suffix_of(file) != ".md"]
    documents = sorted([*records, *texts])
    if len(documents) >= len(images):
        return documents
    if _size(documents) >= _NOTE_BYTES:
        raise _unclear(folder, documents, images)
    return images


def _size(files: list[Path]) -> int:
    return sum(file.stat().st_size for file in files)


def _may_name_images(records: Path) -> bool:
    """Whether a file of records may refer to images: it is Parquet, or its first MiB holds an image's suffix."""
    with opened_bytes(records) as file:
        start = file.read(2**20)
    return start.startswith(b"PAR1") or bool(_IMAGE_NAME.search(start.replace(b"\0", b"")))


def _unclear(folder: Path, *kinds: list[Path]) -> Refusal:
    held = " and ".join(f"{counted(len(files), 'file')} such as {files[0].name!r}" for files in kinds)
    globs = " or ".join(f"'{folder}/**/*{files[0].suffix}'" for files in kinds)
    return Refusal(f"{folder} holds {held}, and either could be the data. Name it with a glob: {globs}.")
