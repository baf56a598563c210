"""What `quantrun data` shows of the samples."""

import math
from collections import Counter
from itertools import groupby
from typing import Any

from quantrun.data.samples import Samples, Tokens
from quantrun.data.tokenize import Encoder
from quantrun.errors import printable
from quantrun.units import counted

_BINS, _BAR = 8, 40
_SAMPLES_SHOWN, _CHARACTERS_SHOWN = 3, 700


def preview(samples: Samples, encoder: Encoder) -> dict[str, Any]:
    """Summarize the samples as JSON data: counts, a histogram of lengths, and a few samples as text."""
    width, count = math.ceil(encoder.seq_len / _BINS), len(samples.sequences)
    lengths = Counter((len(tokens) - 1) // width for tokens in samples.sequences)
    spread = sorted({count * place // _SAMPLES_SHOWN for place in range(_SAMPLES_SHOWN)})
    return {
        **samples.summary(),
        "held_out": len(samples.held_out.sequences) if samples.held_out else 0,
        "seq_len": encoder.seq_len,
        "chat_template": encoder.has_template,
        "lengths": [
            {"from": start + 1, "to": min(start + width, encoder.seq_len), "samples": lengths[start // width]}
            for start in range(0, encoder.seq_len, width)
        ],
        "examples": [{"sample": n, "text": _as_text(samples.sequences[n], encoder)} for n in spread],
        "warnings": samples.warnings,
    }


def _as_text(tokens: Tokens, encoder: Encoder) -> str:
    """Decode the tokens, with each run of image tokens shortened to "[count x token]"."""
    image = encoder.image_token
    runs = ((is_image, list(run)) for is_image, run in groupby(tokens, lambda token: token == image))
    decode = encoder.tokenizer.decode
    return "".join(f"[{len(run)} x {decode(run[:1])}]" if is_image else decode(run) for is_image, run in runs)


def describe(shown: dict[str, Any]) -> str:
    """Format the result of `preview` for the terminal."""
    lines = []
    for source in shown["sources"]:
        counts = {key: source[key] for key in ("empty", "cut", "resized")} | {"unusable": len(source["unusable"])}
        others = "".join(f", {count} {key}" for key, count in counts.items() if count)
        lines += [
            f"Source   {source['source']}",
            f"Shape    {'; '.join(source['shapes'])}{', packed' if source['packed'] else ''}",
            f"Taken    {counted(source['samples'], 'sample')} from {counted(source['records'], 'record')} read{others}",
            *(f"Skipped  {text}" for text in source["unusable"]),
            "",
        ]
    images = f", {counted(shown['images'], 'image')}" if shown["images"] else ""
    more = f", and {shown['held_out']} to evaluate on" if shown["held_out"] else ""
    layout = "through the model's template" if shown["chat_template"] else "in the plain layout, for lack of a template"
    lines += [f"Samples  {shown['samples']} ({shown['tokens']} tokens{images}){more}", f"Chats    {layout}"]
    lines += [f"Digest   {shown['digest']}", "", "Tokens in a sample"]
    most = max(bucket["samples"] for bucket in shown["lengths"])
    for bucket in shown["lengths"]:
        bar = "#" * math.ceil(_BAR * bucket["samples"] / most)
        lines.append(f"{bucket['from']:>7} to {bucket['to']:<7}{bucket['samples']:>6}  {bar}".rstrip())
    for example in shown["examples"]:
        text = example["text"]
        text = text if len(text) <= _CHARACTERS_SHOWN else f"{text[:_CHARACTERS_SHOWN]} [...]"
        lines += ["", f"Sample {example['sample']}", *(f"  | {line}" for line in text.split("\n"))]
    return printable("\n".join(lines))
