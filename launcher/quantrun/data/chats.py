"""Chats as people store them, turned into the messages that chat templates take."""

import json
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from quantrun.data.examples import Broken, ExactObject, clean_text, exact_text, plain_name

# Its content is a list of text and of the images between it. Its other keys are as they were stored.
Message = dict[str, Any]
_ROLES = {
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bard", "bing", "model", "bot", "function_call"), "assistant"),
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("tool", "function", "observation", "ipython"), "tool"),
}
# Templates tell these from the four usual ones.
_OWN_ROLES = ("developer", "function", "observation", "ipython")
_IMAGE_FIELDS = ("image", "image_url", "url", "path")
_PLACEHOLDER = "<image>"
# The key under which a message keeps a role of those, and any content but text. It is no name, so no record has it.
_AS_STORED = " as stored"


def read_messages(turns: Any) -> list[Message]:
    """OpenAI's or ShareGPT's. Empty if none of them says anything."""
    if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
        raise Broken("expected a list of messages")
    messages = list(map(_message, turns))
    says_something = (
        message.get("tool_calls") or any(isinstance(part, dict) or part.strip() for part in message["content"])
        for message in messages
    )
    return messages if any(says_something) else []


def turn(role: str, text: Any) -> list[Message]:
    """From a field of a record, without the spaces around it."""
    return read_messages([{"role": role, "content": clean_text(text) if isinstance(text, str) else text}])


def without_nulls(value: Any) -> Any:
    """Arrow gives each object the keys of all that stand in its place, with null for those that it did not have."""
    if isinstance(value, dict) and not isinstance(value, ExactObject):
        # Templates tell a message's null content from none.
        kept = ("content", "value") if {"role", "from"} & set(map(plain_name, value)) else ()
        return {key: without_nulls(own) for key, own in value.items() if own is not None or plain_name(key) in kept}
    return [without_nulls(item) for item in value] if isinstance(value, list) else value


def _message(stored: dict[str, Any]) -> Message:
    fields = {plain_name(key): value for key, value in stored.items() if value is not None}
    role, content = fields.get("role", fields.get("from")), fields.get("content", fields.get("value"))
    if plain_name(str(role)) not in _ROLES:
        raise Broken(f"a message has the role {role!r:.40}, which is none of system, user, assistant and tool")
    keys = set(map(plain_name, stored))
    if not keys & {"content", "value", "tool_calls", "function_call", "thinking", "reasoning", "reasoning_content"}:
        raise Broken(f"a message has neither 'content' nor 'value', but {', '.join(fields):.100}")
    parts = [part for own in (content if isinstance(content, list) else [content]) if (part := _part(own))]
    if isinstance(images := fields.get("images"), list):
        parts[:0] = [{"image": image} for image in images]
    as_stored: dict[str, Any] = {"role": role} if fields.get("role") in _OWN_ROLES else {}
    if content is None or (isinstance(content, list | dict) and all(isinstance(part, str) for part in parts)):
        as_stored["content"] = content if keys & {"content", "value"} else ...
    read = ("role", "from", "content", "value", "images")
    others = {key: value for key, value in stored.items() if value is not None and plain_name(key) not in read}
    return {**others, "role": _ROLES[plain_name(str(role))], "content": parts, _AS_STORED: as_stored}


def _part(stored: Any) -> str | dict[str, Any]:
    if not isinstance(stored, dict):
        return exact_text(stored)
    if stored.keys().isdisjoint(("type", "text", *_IMAGE_FIELDS)):  # Such as a tool's result.
        return json.dumps(stored, ensure_ascii=False, default=str)
    kind = str(stored.get("type") or ("text" if stored.get("text") is not None else "image"))
    if "text" in kind:
        return exact_text(stored.get("text"))
    if kind in ("thinking", "reasoning"):
        return exact_text(stored.get(kind, stored.get("text")))
    if "image" not in kind:
        raise Broken(f"a message has a part of the type {kind!r:.40}, which is neither text nor an image")
    return {"image": next((stored[key] for key in _IMAGE_FIELDS if stored.get(key)), None)}


def without_image_places(messages: list[Message]) -> list[Message]:
    """Those that a record's own images would fill, where these are not used."""
    return [{**own, "content": [part for part in own["content"] if part != {"image": None}]} for own in messages]


def with_images(messages: list[Message], listed: list[Any], characters: int) -> tuple[list[Message], list[Any]]:
    """Messages whose content is typed parts, and their images in order. Text is kept up to `characters`.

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
                if isinstance(piece, str) and (text := piece.strip() if len(pieces) > 1 else piece):
                    yield text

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


def template_inputs(messages: list[Message], takes_parts: bool) -> Iterator[list[Message]]:
    """The chat as it was stored, and then in the other forms that a template which fails on it may take.

    Those have only the usual roles and only text as content, and a tool call's arguments as JSON text or as an object.
    """
    plain = [{key: value for key, value in message.items() if key != _AS_STORED} for message in messages]
    plain = plain if takes_parts else as_plain_strings(plain)
    stored = []
    for message, simple in zip(messages, plain, strict=True):
        own = simple | message.get(_AS_STORED, {})
        # Parts may have got images since, and a processor's template takes its text only in parts.
        own |= {"content": simple["content"]} if takes_parts and simple["content"] else {}
        stored.append({key: value for key, value in own.items() if value is not ...})
    given: list[list[Message]] = []
    for form in (stored, plain):
        for chat in (form, [_with_other_arguments(message) for message in form]):
            if chat not in given:
                given.append(chat)
                yield chat


def listed_texts(messages: list[Message]) -> list[str]:
    """Of `template_inputs`: the text in contents that are lists, which some templates drop or print as Python does."""
    lists = (message["content"] for message in messages if isinstance(message.get("content"), list))
    texts = (part.get("text") if isinstance(part, dict) else part for parts in lists for part in parts)
    return [text.strip() for text in texts if isinstance(text, str)]


def _with_other_arguments(message: Message) -> Message:
    def turned(call: Any) -> Any:
        with suppress(TypeError, KeyError, ValueError, RecursionError):
            given = call["function"]["arguments"]
            other = json.loads(given) if isinstance(given, str) else json.dumps(given, ensure_ascii=False)
            return {**call, "function": {**call["function"], "arguments": other}}
        return call

    calls = message.get("tool_calls")
    return {**message, "tool_calls": list(map(turned, calls))} if isinstance(calls, list) else message


def as_plain_strings(messages: list[Message]) -> list[Message]:
    """Templates of models without vision take no parts."""
    return [{**message, "content": "\n".join(part["text"] for part in message["content"])} for message in messages]


def plain_layout(messages: list[Message]) -> str:
    """For a model without a chat template."""

    def said(message: Message) -> str:
        calls = message.get("tool_calls") and json.dumps(message["tool_calls"], ensure_ascii=False, default=str)
        return "\n".join(filter(None, [message["content"].strip(), calls]))

    return "\n\n".join(f"{own['role'].capitalize()}: {said(own)}" for own in as_plain_strings(messages) if said(own))
