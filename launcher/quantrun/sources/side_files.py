"""Which of a model's files travel with it unchanged: tokenizer, templates, licence and the like."""

from fnmatch import fnmatch
from pathlib import Path

_TEMPLATE_FOLDER = "additional_chat_templates"

# Weights in any format, and their indexes. A server could prefer a stale copy to the quantized one.
_WEIGHT_PATTERNS = (
    *("*.safetensors", "*.bin", "*.pt", "*.pth", "*.ckpt", "*.gguf", "*.h5", "*.msgpack", "*.nemo"),
    *("*.onnx", "*.onnx_data", "*.ot", "*.tflite", "*.index.json"),
)
# Every exporter writes its own, and a server would believe one that came from the source.
_CONFIGS = ("config.json", "hf_quant_config.json", "quantize_config.json", "quant_cfg.json")
_VOCABULARY_PATTERNS = ("tokenizer.json", "vocab.*", "*.model", "*.tiktoken", "tekken.json")
# The config can name the tokenizer's class.
_TOKENIZER_PATTERNS = (
    *_VOCABULARY_PATTERNS,
    "*token*.json",
    "token*.py",
    "merges.txt",
    "chat_template.*",
    "config.json",
)


def is_side_file(name: str) -> bool:
    """`name` is relative to the model's folder."""
    folder, _, file = name.rpartition("/")
    return (
        folder in ("", _TEMPLATE_FOLDER)
        and name not in _CONFIGS
        and not file.startswith(".")
        and not any(fnmatch(file, pattern) for pattern in _WEIGHT_PATTERNS)
    )


def is_vocabulary(name: Path) -> bool:
    return any(fnmatch(str(name), pattern) for pattern in _VOCABULARY_PATTERNS)


def has_vocabulary(folder: Path) -> bool:
    return any(any(folder.glob(pattern)) for pattern in _VOCABULARY_PATTERNS)


def tokenizer_files(folder: Path) -> set[Path]:
    """Those that decide which ids a text gets."""
    return {file for pattern in _TOKENIZER_PATTERNS for file in folder.glob(pattern) if file.is_file()}


def is_tokenizer_file(name: Path) -> bool:
    return name.parts[0] == _TEMPLATE_FOLDER or any(fnmatch(name.name, pattern) for pattern in _TOKENIZER_PATTERNS)


def prepares_inputs(name: Path) -> bool:
    return is_tokenizer_file(name) or any(map(name.match, ("*process*.json", "*process*.py", "generation_config.json")))


def side_files_in(folder: Path) -> dict[Path, Path]:
    """By their paths relative to `folder`."""
    files = [path for path in (*folder.glob("*"), *folder.glob(f"{_TEMPLATE_FOLDER}/*")) if path.is_file()]
    return {name: path for path in sorted(files) if is_side_file(str(name := path.relative_to(folder)))}
