"""Chats as people store them, turned into the messages that chat templates take."""

import json
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from quantrun.data.examples import Broken, ExactObject, clean_text, exact_text, plain_name

# A chat message. Its "content" is a list of texts and images, in order. Its other keys are as they were stored.
Message = dict[str, Any]
_ROLES = {
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bard", "bing", "model", "bot", "function_call"), "assistant"),
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("tool", "function", "observation", "ipython"), "tool"),
}
# Some templates treat these roles differently from the four usual ones, so they are tried as stored first.
_SPECIAL_ROLES = ("developer", "function", "observation", "ipython")
_IMAGE_FIELDS = ("image", "image_url", "url", "path")
_PLACEHOLDER = "<image>"
# The key under which a message keeps its stored role, if that is special, and its stored content, if that is null,
# absent (`...`), an object or a list without images. The leading space keeps it apart from a record's keys.
_AS_STORED = " as stored"


def read_messages(turns: Any) -> list[Message]:
    """Parse a list of OpenAI or ShareGPT messages. Empty if none has text, an image or a tool call."""
    if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
        raise Broken("expected a list of messages")
    messages = list(map(_message, turns))
    says_something = (
        message.get("tool_calls") or any(isinstance(part, dict) or part.strip() for part in message["content"])
        for message in messages
    )
    return messages if any(says_something) else []


def turn(role: str, text: Any) -> list[Message]:
    """A list of one message, made from a record's field with its text stripped. Empty if the field is."""
    return read_messages([{"role": role, "content": clean_text(text) if isinstance(text, str) else text}])


def without_nulls(value: Any) -> Any:
    """Drop the null keys of objects, at any depth, but for a message's content.

    Arrow gives each object the keys of all others in its column, with null for those that it did not have.
    """
    if isinstance(value, dict) and not isinstance(value, ExactObject):
        # Templates treat null content differently from a missing content key.
        kept = ("content", "value") if {"role", "from"} & set(map(plain_name, value)) else ()
        return {
            key: without_nulls(member) for key, member in value.items() if member is not None or plain_name(key) in kept
        }
    return [without_nulls(item) for item in value] if isinstance(value, list) else value


def _message(stored: dict[str, Any]) -> Message:
    fields = {plain_name(key): value for key, value in stored.items() if value is not None}
    role, content = fields.get("role", fields.get("from")), fields.get("content", fields.get("value"))
    if plain_name(str(role)) not in _ROLES:
        raise Broken(f"a message has the role {role!r:.40}, which is none of system, user, assistant and tool")
    keys = set(map(plain_name, stored))
    if not keys & {"content", "value", "tool_calls", "function_call", "thinking", "reasoning", "reasoning_content"}:
        raise Broken(f"a message has neither 'content' nor 'value', but {', '.join(fields):.100}")
    parts = [part for item in (content if isinstance(content, list) else [content]) if (part := _part(item))]
    if isinstance(images := fields.get("images"), list):
        parts[:0] = [{"image": image} for image in images]
    as_stored: dict[str, Any] = {"role": role} if fields.get("role") in _SPECIAL_ROLES else {}
    if content is None or (isinstance(content, list | dict) and all(isinstance(part, str) for part in parts)):
        as_stored["content"] = content if keys & {"content", "value"} else ...
    read = ("role", "from", "content", "value", "images")
    others = {key: value for key, value in stored.items() if value is not None and plain_name(key) not in read}
    return {**others, "role": _ROLES[plain_name(str(role))], "content": parts, _AS_STORED: as_stored}


def _part(stored: Any) -> str | dict[str, Any]:
    """One part of a message's content, as text or as {"image": source}. The source is None in a placeholder."""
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
    """Drop the empty image parts that the record's images would fill, for a model that takes no images."""
    return [
        {**message, "content": [part for part in message["content"] if part != {"image": None}]} for message in messages
    ]


def with_images(messages: list[Message], listed: list[Any], characters: int) -> tuple[list[Message], list[Any]]:
    """Return the messages with typed parts as content, and their images in order. Text is cut at `characters`.

    `listed` are the images in the record's image field. They fill the empty image parts and LLaVA's placeholders, and
    the rest open the first user turn.
    """
    waiting, images = list(listed), []

    def parts(content: list[Any]) -> Iterator[Any]:
        for part in content:
            pieces = part.split(_PLACEHOLDER) if isinstance(part, str) and listed else [part]
            for number, piece in enumerate(pieces):
                if number or isinstance(piece, dict):
                    inline = piece["image"] if isinstance(piece, dict) else None
                    if inline is None and not waiting:
                        raise Broken("its messages have places for more images than the record has")
                    yield {"image": waiting.pop(0) if inline is None else inline}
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
    """Yield the chat as it was stored, then the other forms to try if a template fails on that.

    One form has only the usual roles and only text as content. Each form is also tried with its tool calls' arguments
    switched between JSON text and an object.
    """
    plain = [{key: value for key, value in message.items() if key != _AS_STORED} for message in messages]
    plain = plain if takes_parts else as_plain_strings(plain)
    stored = []
    for message, simple in zip(messages, plain, strict=True):
        restored = simple | message.get(_AS_STORED, {})
        # The stored content lacks the images that `with_images` added, and a processor's template takes only parts.
        restored |= {"content": simple["content"]} if takes_parts and simple["content"] else {}
        stored.append({key: value for key, value in restored.items() if value is not ...})
    given: list[list[Message]] = []
    for form in (stored, plain):
        for chat in (form, [_with_other_arguments(message) for message in form]):
            if chat not in given:
                given.append(chat)
                yield chat


def listed_texts(messages: list[Message]) -> list[str]:
    """The texts in those contents that are lists, in a chat from `template_inputs`.

    Some templates drop such a list, or print its Python repr.
    """
    lists = (message["content"] for message in messages if isinstance(message.get("content"), list))
    texts = (part.get("text") if isinstance(part, dict) else part for parts in lists for part in parts)
    return [text.strip() for text in texts if isinstance(text, str)]


def _with_other_arguments(message: Message) -> Message:
    """The message with its tool calls' arguments switched from JSON text to an object, or the reverse."""

    def turned(call: Any) -> Any:
        with suppress(TypeError, KeyError, ValueError, RecursionError):
            given = call["function"]["arguments"]
            other = json.loads(given) if isinstance(given, str) else json.dumps(given, ensure_ascii=False)
            return {**call, "function": {**call["function"], "arguments": other}}
        return call

    calls = message.get("tool_calls")
    return {**message, "tool_calls": list(map(turned, calls))} if isinstance(calls, list) else message


def as_plain_strings(messages: list[Message]) -> list[Message]:
    """Join each message's text parts into one string, since templates of models without vision take no parts."""
    return [{**message, "content": "\n".join(part["text"] for part in message["content"])} for message in messages]


def plain_layout(messages: list[Message]) -> str:
    """Render a chat as "Role: text" paragraphs, for a model without a chat template."""

    def said(message: Message) -> str:
        calls = message.get("tool_calls") and json.dumps(message["tool_calls"], ensure_ascii=False, default=str)
        return "\n".join(filter(None, [message["content"].strip(), calls]))

    return "\n\n".join(
        f"{message['role'].capitalize()}: {said(message)}" for message in as_plain_strings(messages) if said(message)
    )
