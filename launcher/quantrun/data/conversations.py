"""Chats as people store them, turned into the messages that chat templates take."""

import json
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from quantrun.data.examples import Broken, clean_text, plain_name

Message = dict[str, Any]
_ROLES = {
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bard", "bing", "model", "bot", "function_call"), "assistant"),
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("tool", "function", "observation", "ipython"), "tool"),
}
_IMAGE_FIELDS = ("image", "image_url", "url", "path")
_PLACEHOLDER = "<image>"


def read_messages(turns: Any) -> list[Message]:
    """OpenAI's or ShareGPT's. Each content is a list of text and, as they are stored, the images between it."""
    if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
        raise Broken("expected a list of messages")
    return [message for message in map(_message, turns) if message["content"] or "tool_calls" in message]


def turn(role: str, text: Any) -> list[Message]:
    return read_messages([{"role": role, "content": text}])


def _message(stored: dict[str, Any]) -> Message:
    fields = {plain_name(key): value for key, value in stored.items() if value is not None}
    role, content = fields.get("role", fields.get("from")), fields.get("content", fields.get("value"))
    if plain_name(str(role)) not in _ROLES:
        raise Broken(f"a message has the role {role!r:.40}, which is none of system, user, assistant and tool")
    if content is None and not {"content", "value", "tool_calls"} & set(map(plain_name, stored)):
        raise Broken(f"a message has neither 'content' nor 'value', but {', '.join(fields):.100}")
    parts = [part for own in (content if isinstance(content, list) else [content]) if (part := _part(own))]
    if isinstance(images := fields.get("images"), list):
        parts[:0] = [{"image": image} for image in images]
    message = {"role": _ROLES[plain_name(str(role))], "content": parts}
    if calls := fields.get("tool_calls"):
        message["tool_calls"] = [_tool_call(call) for call in calls] if isinstance(calls, list) else calls
    return message | {key: fields[key] for key in ("name", "tool_call_id", "reasoning_content") if key in fields}


def _part(stored: Any) -> str | dict[str, Any]:
    if not isinstance(stored, dict):
        return clean_text(stored)
    if stored.keys().isdisjoint(("type", "text", *_IMAGE_FIELDS)):  # Such as a tool's result.
        return json.dumps(stored, ensure_ascii=False, default=str)
    kind = str(stored.get("type") or ("text" if stored.get("text") is not None else "image"))
    if "text" in kind:
        return clean_text(stored.get("text"))
    if "image" not in kind:
        raise Broken(f"a message has a part of the type {kind!r:.40}, which is neither text nor an image")
    return {"image": next((stored[key] for key in _IMAGE_FIELDS if stored.get(key)), None)}


def _tool_call(call: Any) -> Any:
    """OpenAI stores the arguments as JSON text, which templates would quote a second time."""
    with suppress(TypeError, KeyError, ValueError, RecursionError):
        return {**call, "function": {**call["function"], "arguments": json.loads(call["function"]["arguments"])}}
    return call


def without_image_places(messages: list[Message]) -> list[Message]:
    """Those that a record's own images would fill, where these are not used."""
    return [{**own, "content": [part for part in own["content"] if part != {"image": None}]} for own in messages]


def with_images(messages: list[Message], listed: list[Any], characters: int) -> tuple[list[Message], list[Any]]:
    """Messages for a template, and their images in order. Text is kept up to `characters`.

    The record's own images fill the image parts that have none, and LLaVA's placeholders. The rest open the first turn.
    """
    waiting, images = list(listed), []

    def parts(content: list[Any]) -> Iterator[Any]:
        for part in content:
            pieces = part.split(_PLACEHOLDER) if isinstance(part, str) and listed else [part]
            for number, piece in enumerate(pieces):
                if number or isinstance(piece, dict):
                    own = piece["image"] if isinstance(piece, dict) else None
                    if own is None and not waiting:
                        raise Broken("its messages have places for more images than the record has")
                    yield {"image": waiting.pop(0) if own is None else own}
                if isinstance(piece, str) and piece.strip():
                    yield piece.strip()

    contents = [list(parts(message["content"])) for message in messages]
    first = next((number for number, message in enumerate(messages) if message["role"] == "user"), 0)
    contents[first][:0] = [{"image": image} for image in waiting]
    finished = []
    for message, content in zip(messages, contents, strict=True):
        typed = []
        for part in content:
            if isinstance(part, dict):
                images.append(part["image"])
                typed.append({"type": "image"})
            else:
                typed.append({"type": "text", "text": part[: max(characters, 1)]})
                characters -= len(part)
        finished.append({**message, "content": typed})
    return finished, images


def as_plain_strings(messages: list[Message]) -> list[Message]:
    """Templates of models without vision take no parts."""
    return [{**message, "content": "\n".join(part["text"] for part in message["content"])} for message in messages]


def plain_layout(messages: list[Message]) -> str:
    """For a model without a chat template."""
    return "\n\n".join(f"{own['role'].capitalize()}: {own['content']}" for own in as_plain_strings(messages))
