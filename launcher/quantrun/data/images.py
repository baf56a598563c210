"""Reading an image from a file, a URL or a record, and decoding it to upright RGB pixels."""

import base64
import io
from pathlib import Path
from urllib.parse import unquote_to_bytes

from PIL import Image, ImageOps, UnidentifiedImageError

from quantrun.data import downloads
from quantrun.data.downloads import Downloader, shown_url, too_large
from quantrun.data.examples import ImageSource, Unusable
from quantrun.errors import first_line

# Below the size at which Pillow starts to warn.
MAX_PIXELS = 80_000_000
# Pillow knows many more, and hands some of those to other programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")


def image_bytes(source: ImageSource, downloader: Downloader) -> bytes:
    """Read or download an image's file, and check that `decoded` takes it. Raises Unusable otherwise."""
    is_url = isinstance(source, str) and source.lower().startswith(("http://", "https://"))
    name = shown_url(str(source)) if is_url else f"the image {source}" if isinstance(source, Path) else "its image"
    try:
        content = downloader.get(str(source)) if is_url else _stored(source)
        if len(content) > downloads.MAX_IMAGE_BYTES:
            raise too_large()
        decoded(content)
    except Unusable as error:
        raise Unusable(f"{name} {error}") from None
    if is_url:
        downloader.keep(str(source), content)
    return content


def _stored(source: ImageSource) -> bytes:
    """The bytes of an image that needs no download: one in the record, a local file or a data URI."""
    if isinstance(source, bytes):
        return source
    try:
        if isinstance(source, Path):
            if not source.is_file():
                raise Unusable("does not exist")
            with source.open("rb") as file:
                return file.read(downloads.MAX_IMAGE_BYTES + 1)
        if not source.startswith("data:"):
            raise Unusable(f"is at {source!r:.100}, which is neither an http(s) URL nor a file beside the data")
        kind, _, payload = source.partition(",")
        return base64.b64decode(unquote_to_bytes(payload) + b"==") if "base64" in kind else unquote_to_bytes(payload)
    except (OSError, ValueError) as error:
        raise Unusable(f"cannot be read: {getattr(error, 'strerror', None) or first_line(error)}") from None


def decoded(content: bytes) -> Image.Image:
    """Decode an image's file to upright RGB. Transparent parts become white, as they are usually shown."""
    Image.init()
    try:
        image: Image.Image = Image.open(io.BytesIO(content), formats=[name for name in _FORMATS if name in Image.OPEN])
        if image.width * image.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        image = ImageOps.exif_transpose(image)
        if image.mode.startswith("I"):  # 16 bits of grey, which a conversion would clip.
            image = image.convert("I").point(lambda value: value / 257).convert("L")
        if image.mode == "F" and image.getextrema()[1] <= 1:  # type: ignore[operator]
            image = image.point(lambda value: value * 255).convert("L")
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image.convert("RGB")
    except Image.DecompressionBombError:
        raise Unusable(f"has over {MAX_PIXELS:,} pixels") from None
    except UnidentifiedImageError:
        raise Unusable(f"is not an image in one of the formats {', '.join(_FORMATS)}") from None
    except Exception as error:  # Each decoder has errors of its own.
        raise Unusable(f"is damaged: {first_line(error)}") from None


def shrunk(content: bytes, longest_side: int) -> bytes:
    """The image as a PNG file, scaled down so that no side is over `longest_side`."""
    image, buffer = decoded(content), io.BytesIO()
    image.thumbnail((longest_side, longest_side), Image.Resampling.BICUBIC)
    image.save(buffer, "PNG", compress_level=1)
    return buffer.getvalue()
