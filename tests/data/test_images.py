"""Images from files, data URIs and a server on the loopback interface, through transformers' own processors."""

import base64
import io
import random
import threading
from collections import Counter
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from PIL import Image

from quantrun.data import downloads, images
from quantrun.data.stored import store_samples, stored_samples
from quantrun.errors import Refusal
from tests.support.data import as_lines
from tests.support.jobs import make_job
from tests.support.processors import processor


def saved(image, kind="PNG", **options):
    image.save(buffer := io.BytesIO(), kind, **options)
    return buffer.getvalue()


def picture(size=(84, 56), colour=(200, 30, 30)):
    return saved(Image.new("RGB", size, colour))


PICTURE = picture()


@pytest.fixture
def see(choose):
    def see(records, name="a.jsonl", family="qwen2_5_vl", seq_len=200, **settings):
        content = as_lines(records) if isinstance(records, list) else records
        return choose(content, name, preprocessor=processor(family), seq_len=seq_len, **settings)

    return see


def text_of(samples, number=0):
    return processor().tokenizer.decode(samples.sequences[number]).replace("<|image_pad|>" * 6, "*")


def test_every_way_to_give_an_image_gives_the_same_sample(see, tmp_path):
    (tmp_path / "pictures").mkdir()
    (tmp_path / "pictures" / "a b.png").write_bytes(PICTURE)
    uri, question = f"data:image/png;base64,{base64.b64encode(PICTURE).decode()}", {"type": "text", "text": "Why?"}
    expected = see(None, "pictures", prompt="Why?")
    assert text_of(expected) == "<s>user: <|vision_start|>*<|vision_end|>Why?\nassistant:"
    for record in [
        {"messages": [{"role": "user", "content": [{"type": "image", "image": "pictures/a b.png"}, question]}]},
        {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": uri}}, question]}]},
        {"messages": [{"role": "user", "content": [{"type": "image"}, question]}], "images": [uri]},
        {"messages": [{"role": "user", "content": "Why?"}], "Image": "pictures\\a b.png"},
        {"conversations": [{"from": "human", "value": "<image>\nWhy?"}], "image": str(tmp_path / "pictures/a b.png")},
    ]:
        assert see([record]) == expected
    assert see("id;Image URL\n1;pictures/a b.png", "a.csv", prompt="Why?") == expected
    assert see([{"photo": uri, "id": "x"}], image_column="photo", prompt="Why?") == expected
    (tmp_path / "pictures" / "metadata.jsonl").write_text(as_lines([{"file_name": "a b.png", "text": "It is red."}]))
    assert text_of(see(None, "pictures")).endswith("What does the image show?\nassistant: It is red.\n")


def test_text_and_images_mix_and_the_digest_covers_the_pixels(see, tmp_path):
    (tmp_path / "a.png").write_bytes(PICTURE)
    records = [{"text": "Only words"}, {"text": "Red", "image": "a.png"}]
    first = see(records)
    assert text_of(first) == "<s>Only words" and list(first.pictures) == [1]
    (tmp_path / "a.png").write_bytes(picture(colour="blue"))
    assert see(records).sequences == first.sequences and see(records).digest != first.digest
    with pytest.raises(Refusal, match="cannot be packed"):
        see(records, packing=True)


def test_a_model_without_vision_says_what_it_leaves_out(choose, tmp_path):
    assert "'image' of" in choose(as_lines([{"text": "Red", "image": "a.png"}]), "a.jsonl", samples=1).warnings[0]
    with pytest.raises(Refusal, match="holds images, and the model takes none"):
        choose(PICTURE, "a.png")
    with pytest.raises(Refusal, match="line 1: it has an image, and the model takes none"):
        choose(
            as_lines([{"messages": [{"role": "user", "content": [{"type": "image", "image": "a.png"}]}]}]), "b.jsonl"
        )


def rotated():
    upright = Image.new("RGB", (40, 20), "white")
    upright.paste("black", (0, 0, 20, 20))
    (exif := Image.Exif())[0x0112] = 6
    return saved(upright.transpose(Image.Transpose.ROTATE_90), "JPEG", exif=exif)


def with_palette(**options):
    (image := Image.new("P", (40, 20), 1)).putpalette([0, 0, 0, 10, 200, 30])
    return saved(image, **options)


@pytest.mark.parametrize(
    ("content", "colour"),
    [
        (saved(Image.new("L", (40, 20), 90)), (90, 90, 90)),
        (saved(Image.new("I;16", (40, 20), 90 * 257)), (90, 90, 90)),
        (saved(Image.new("1", (40, 20), 1)), (255, 255, 255)),
        (with_palette(), (10, 200, 30)),
        (with_palette(kind="GIF", transparency=1), (255, 255, 255)),
        (saved(Image.new("RGBA", (40, 20), (0, 0, 255, 128))), (127, 127, 255)),
        (saved(Image.new("LA", (40, 20), (0, 0))), (255, 255, 255)),
        (saved(Image.new("CMYK", (40, 20), (0, 255, 255, 0)), "JPEG"), (255, 0, 0)),
        (saved(Image.new("RGB", (40, 20), "blue"), "WEBP", lossless=True), (0, 0, 255)),
        (rotated(), (0, 0, 0)),
    ],
    ids=["grey", "16-bit", "1-bit", "palette", "clear-palette", "alpha", "grey-alpha", "cmyk", "webp", "exif"],
)
def test_every_mode_becomes_upright_rgb(content, colour, see):
    (file,) = see(content, "a.png").pictures[0].files
    image = images.decoded(file)
    assert (image.mode, image.size) == ("RGB", (40, 20)) and image.getpixel((5, 10)) == pytest.approx(colour, abs=2)


@pytest.mark.parametrize("family", ["qwen2_5_vl", "llama4", "idefics3"])
def test_a_long_sample_is_resized_or_skipped_and_no_image_token_is_cut(family, see, tmp_path):
    (tmp_path / "a.png").write_bytes(picture((700, 500)))
    image_processor, lengths = processor(family), set()
    image_token = image_processor.tokenizer.convert_tokens_to_ids(
        "<|patch|>" if family == "llama4" else image_processor.image_token
    )
    for seq_len, caption in [(2000, "Red"), (64, "Red"), (64, "Red " * 99)]:
        samples = see([{"image": "a.png", "text": caption}], family=family, seq_len=seq_len, samples=1, prompt="Why?")
        (tokens,), ((file,), options, *_), (source,) = samples.sequences, samples.pictures[0], samples.sources
        whole = image_processor(text=[image_processor.image_token], images=[[images.decoded(file)]], **options)
        assert len(tokens) <= seq_len and tokens.count(image_token) == list(whole["input_ids"][0]).count(image_token)
        assert (source["resized"], source["cut"]) == (seq_len == 64, len(caption) > 9)
        assert ("made smaller" in "".join(samples.warnings)) == (seq_len == 64)
        lengths.add(tokens.count(image_token))
    assert len(lengths) > 1
    with pytest.raises(Refusal, match="its images end at token"):
        see(None, "a.png", family=family, seq_len=8)


def test_unusable_images_are_counted_named_and_replaced(see, tmp_path, monkeypatch):
    monkeypatch.setattr(images, "MAX_PIXELS", 10_000)
    noise = saved(Image.frombytes("RGB", (64, 64), random.Random(0).randbytes(64 * 64 * 3)))
    bad = {"cut.png": noise[:5000], "page.png": b"<html>", "huge.png": picture((200, 200))}
    for name, content in (bad | {"good.png": PICTURE}).items():
        (tmp_path / name).write_bytes(content)
    names = [*bad, "absent.png", "ftp://example.invalid/a.png", *["good.png"] * 5]
    samples = see([{"image": name} for name in names], samples=10, max_unusable=0.5)
    reasons = ["is damaged", "is not an image", "has over 10,000 pixels", "does not exist", "neither an http"]
    unusable = sorted(samples.sources[0]["unusable"])
    assert len(samples.sequences) == 5 and "5 unusable samples" in samples.warnings[1]
    assert all(
        f"line {n}: " in text and why in text for n, (text, why) in enumerate(zip(unusable, reasons, strict=True), 1)
    )
    with pytest.raises(Refusal, match=r"5 of 10 samples .* data.max_unusable=0.4"):
        see(None, samples=10, max_unusable=0.4)


def test_stored_samples_keep_their_images(see, model, tmp_path):
    samples = see(picture((700, 500)), "a.png", family="idefics3", seq_len=64)
    store_samples(tmp_path / "stored", job := make_job(model, tmp_path / "out", data=tmp_path / "a.png"), samples)
    (tmp_path / "a.png").unlink()
    stored = stored_samples(tmp_path / "stored", job)
    assert stored == samples and stored.warnings == samples.warnings


@pytest.fixture
def server(monkeypatch):
    """Its address, and how often each path was asked for."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(downloads, "MAX_IMAGE_BYTES", 50_000)
    monkeypatch.setattr(downloads, "_PAUSE_SECONDS", 0)
    asked, over = Counter(), threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def answer(self, status, body=b"", **headers):
            self.send_response(status)
            for name, value in headers.items():
                self.send_header(name.replace("_", "-"), value)
            self.end_headers()
            self.wfile.write(body)

        def do_GET(self):
            asked[path := self.path[1:].partition("?")[0]] += 1
            with suppress(OSError):
                if path == "stall":
                    over.wait()
                elif path in ("trickle", "endless"):
                    self.answer(200)
                    while not over.wait(0.05 if path == "trickle" else 0):
                        self.wfile.write(b"x" * (1 if path == "trickle" else 9999))
                elif path in ("loop", "moved"):
                    self.answer(302, Location="/loop" if path == "loop" else "/good")
                elif path == "announced":
                    self.answer(200, Content_Length=str(10**9))
                elif path == "good" or (path == "flaky" and asked[path] > 2):
                    self.answer(200, PICTURE)
                else:
                    self.answer({"flaky": 503, "down": 503, "page": 200}.get(path, 404), b"<html>")

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as http_server:
        threading.Thread(target=http_server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{http_server.server_port}", asked
        over.set()
        http_server.shutdown()


def test_urls_are_followed_retried_and_cached(server, see):
    address, asked = server
    records = [{"image_url": f"{address}/{path}"} for path in ("moved", "flaky")]
    samples = see(records, samples=2)
    assert [pictures.files for pictures in samples.pictures.values()] == [(PICTURE,)] * 2
    assert see(records, samples=2) == samples and asked == {"moved": 1, "good": 1, "flaky": 3}


@pytest.mark.parametrize(
    ("path", "reason", "requests"),
    [
        ("absent", "gives HTTP 404", 1),
        ("down", "gives HTTP 503", downloads.ATTEMPTS),
        ("stall", "did not arrive within 0.5 s", downloads.ATTEMPTS),
        ("trickle", "did not arrive within 0.5 s", downloads.ATTEMPTS),
        ("loop", "redirects more than 5 times", 6),
        ("announced", "is over", 1),
        ("endless", "is over", 1),
        ("page", "is not an image", 1),
    ],
)
def test_a_bad_url_costs_one_sample_and_bounded_effort(path, reason, requests, server, see, tmp_path):
    address, asked = server
    records = [{"image": f"{address}/{path}?signature=private"}, {"image": f"{address}/good"}]
    samples = see(records, max_unusable=0.5, download_seconds=0.5 if "within" in reason else 60)
    (unusable,) = samples.sources[0]["unusable"]
    assert f"line 1: {address}/{path} {reason}" in unusable and asked[path] == requests
    assert len(samples.sequences) == len(list((tmp_path / ".cache").iterdir())) == 1
