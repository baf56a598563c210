"""From an example to the tokens that the model sees."""

from collections.abc import Iterator
from datetime import date
from itertools import product
from typing import Any, NamedTuple

from quantrun.data.chats import Message, listed_texts, plain_layout, template_inputs
from quantrun.data.examples import Example, Unusable
from quantrun.data.samples import Pictures, Samples, Tokens
from quantrun.errors import Refusal, first_line
from quantrun.models.source import ModelFiles

# Some templates write today's date, and a job that is continued tomorrow must get the same samples.
_TEMPLATE_DATE = date(2025, 1, 1)
_LONGEST_SIDE, _SHORTEST_SIDE = 2048, 56


class Encoded(NamedTuple):
    """One tokenized sample, and whether its text was cut or its images were made smaller."""

    tokens: Tokens
    is_cut: bool = False
    pictures: Pictures | None = None
    is_resized: bool = False


def _lays_out_chats(preprocessor: Any) -> bool:
    """Whether it formats chats: with a template, or with its own class's `apply_chat_template`."""
    method = getattr(type(preprocessor), "apply_chat_template", None)
    is_inherited = method is None or method.__qualname__.startswith("PreTrainedTokenizerBase.")
    has_code = not is_inherited and not hasattr(preprocessor, "image_processor")
    return has_code or bool(getattr(preprocessor, "chat_template", None))


class Encoder:
    """Tokenizes examples into samples of up to `seq_len` tokens.

    `preprocessor` is a tokenizer, or the processor of a model that takes images.
    """

    def __init__(self, preprocessor: Any, seq_len: int) -> None:
        self.takes_images = hasattr(preprocessor, "image_processor")
        self.tokenizer = preprocessor.tokenizer if self.takes_images else preprocessor
        self._preprocessor, self.seq_len = preprocessor, seq_len
        bos = self.tokenizer.bos_token_id
        # The tokens that every sample begins with: BOS, if the tokenizer adds one.
        self.start = [bos] if bos is not None and self.tokenizer("a")["input_ids"][:1] == [bos] else []
        # An encoder model's samples begin with CLS and end with SEP.
        self.end: Tokens = []
        marks = [getattr(self.tokenizer, f"{name}_token_id", None) for name in ("cls", "sep")]
        if None not in marks and (probe := self.tokenizer("a")["input_ids"]) and [probe[0], probe[-1]] == marks:
            self.start, self.end = probe[:1], probe[-1:]
        # How many tokens fit between the start and the end.
        self.room = max(1, seq_len - len(self.start) - len(self.end))
        self._templated = next(filter(_lays_out_chats, (preprocessor, self.tokenizer)), None)

    @property
    def reads_text(self) -> bool:
        """Whether text can be tokenized. False for a model that came without a tokenizer."""
        return hasattr(self.tokenizer, "get_vocab")

    @property
    def has_template(self) -> bool:
        return self._templated is not None

    @property
    def image_token(self) -> int | None:
        """The id of the token that stands for an image patch, or None for a model that takes no images.

        Llama 4's and Gemma's processors have an `image_token` that only marks where an image belongs.
        """
        if not self.takes_images:
            return None
        owner = self.tokenizer if hasattr(self._preprocessor, "boi_token") else self._preprocessor
        name = getattr(self._preprocessor, "img_patch_token", owner.image_token)
        return int(self.tokenizer.convert_tokens_to_ids(str(name)))

    def body(self, example: Example) -> Tokens:
        """All tokens of an example without images, uncut and without the start."""
        tokens = self._tokens(example)
        return tokens if example.is_passage else self._without_start(tokens)

    def sample(self, example: Example, images: list[bytes]) -> Encoded:
        """Tokenize an example, whose image files are `images`, into one sample. Raises Unusable if it cannot be."""
        content: Any = example.content
        if images:
            return self._with_images(self._rendered(content, example.tools), images)
        if example.pictures:
            if not self.takes_images or len(content) > self.seq_len:
                raise Unusable("its images are already prepared, and the model takes none or --seq-len is too short")
            return Encoded(content, pictures=example.pictures)
        # Ids from the data or from a tokenizer's chat template are complete, so no start or end is added.
        is_whole = isinstance(content, list) and (isinstance(content[0], int) or self._tokenizes_chats)
        if not (tokens := self._tokens(example) if is_whole else self.body(example)):
            raise Unusable("the tokenizer finds no tokens in it")
        if is_whole:
            return Encoded(tokens[: self.seq_len], len(tokens) > self.seq_len)
        return Encoded(self.start + tokens[: self.room] + self.end, len(tokens) > self.room)

    @property
    def _tokenizes_chats(self) -> bool:
        """Whether the template gives token ids. A processor's gives text, to which the processor adds the start."""
        return self.has_template and not self.takes_images

    def _tokens(self, example: Example) -> Tokens:
        content: Any = example.content
        if isinstance(content, list) and isinstance(content[0], int):
            return self._imageless(content)
        if isinstance(content, list) and self._tokenizes_chats:
            return list(self._through_template(content, example.tools, tokenize=True, return_dict=False))
        text = content if isinstance(content, str) else self._rendered(content, example.tools)
        return self._imageless(list(self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]))

    def _imageless(self, tokens: Tokens) -> Tokens:
        if self.takes_images and self.image_token in tokens:
            raise Unusable("it has an image's tokens, and no image")
        return tokens

    def _without_start(self, tokens: Tokens) -> Tokens:
        """Strip leading start tokens: a template writes a BOS, and text that came from a template has one too."""
        return tokens[next((place for place, token in enumerate(tokens) if [token] != self.start), len(tokens)) :]

    def _rendered(self, messages: list[Message], tools: list[Any] | None) -> str:
        """The chat as text, through the model's template or else in the plain layout."""
        if self._templated is None:
            marker = {"type": "text", "text": str(getattr(self._preprocessor, "image_token", ""))}
            parts = (
                [marker if part["type"] == "image" else part for part in message["content"]] for message in messages
            )
            return plain_layout(
                [{**message, "content": content} for message, content in zip(messages, parts, strict=True)]
            )
        return str(self._through_template(messages, tools, tokenize=False))

    def _through_template(self, messages: list[Message], tools: list[Any] | None, **options: Any) -> Any:
        """What `apply_chat_template` returns for the first form of the chat that it takes."""
        templated: Any = self._templated
        if "strftime_now" in str(getattr(templated, "chat_template", "")):
            options["strftime_now"] = _TEMPLATE_DATE.strftime
        is_answered, errors = messages[-1]["role"] == "assistant", []
        endings: list[dict[str, bool]] = [{"add_generation_prompt": not is_answered}]
        # Mistral's own tokenizer takes a chat that ends with an answer only as one to go on with.
        endings += [{"continue_final_message": True}] * (is_answered and not getattr(templated, "chat_template", None))
        for ending, chat in product(endings, template_inputs(messages, self.takes_images)):
            try:
                if self.takes_images or self._keeps_listed_text(chat, tools, ending):
                    return templated.apply_chat_template(chat, tools=tools, **ending, **options)
            except Exception as error:  # A template can raise anything.
                errors.append(first_line(error))
        raise Unusable(f"the chat template does not take it: {errors[0]:.200}")

    def _keeps_listed_text(self, chat: list[Message], tools: list[Any] | None, ending: dict[str, bool]) -> bool:
        """Whether the template renders the text of contents that are lists of parts.

        One that knows no such lists drops them, or prints their Python repr, without an error.
        """
        if not (texts := listed_texts(chat)):
            return True
        rendered = self.tokenizer.apply_chat_template(chat, tools=tools, tokenize=False, **ending)
        lists = [str(message["content"]) for message in chat if isinstance(message.get("content"), list)]
        return texts[-1] in rendered and lists[-1] not in rendered

    def _with_images(self, text: str, images: list[bytes]) -> Encoded:
        """Run the processor on a rendered chat and its images.

        The images shrink until all fits, or until they leave half of `seq_len` to a text that is then cut.
        """
        from quantrun.data.images import decoded

        for attempt, pictures in enumerate(self._smaller_and_smaller(images)):  # noqa: B007
            try:
                pixels, options = [[decoded(content) for content in pictures.files]], dict(pictures.options)
                made = self._preprocessor(text=[text], images=pixels, add_special_tokens=False, **options)
            except Exception as error:  # Each processor has its own demands on an image's shape.
                raise Unusable(f"the processor does not take it: {first_line(error):.200}") from None
            tokens = self.start + self._without_start([int(token) for token in made["input_ids"][0]])
            if self.image_token not in tokens:
                raise Unusable("the chat template leaves its image out")
            # The tokens up to and including the one that closes the last image.
            needed = len(tokens) - tokens[::-1].index(self.image_token) + 1
            if len(tokens) <= self.seq_len or needed <= self.seq_len // 2:
                break
        if "image_grid_thw" in made:
            pictures = pictures._replace(grids=[list(map(int, grid)) for grid in made["image_grid_thw"]])
        if min(needed, len(tokens)) > self.seq_len:
            raise Unusable(f"at their smallest, its images end at token {needed}, beyond --seq-len {self.seq_len}")
        return Encoded(
            tokens[: self.seq_len], len(tokens) > self.seq_len, pictures, attempt > 0 or pictures.files != (*images,)
        )

    def _smaller_and_smaller(self, images: list[bytes]) -> Iterator[Pictures]:
        """Yield the images with processor settings, in versions that take fewer and fewer tokens.

        Some processors enlarge an image and cut it into tiles, so that only their settings make it smaller.
        """
        from quantrun.data.images import decoded, shrunk

        sides = [max(decoded(content).size) for content in images]

        def within(side: int) -> tuple[bytes, ...]:
            return tuple(
                shrunk(file, side) if length > side else file for file, length in zip(images, sides, strict=True)
            )

        files, processor = within(_LONGEST_SIDE), self._preprocessor.image_processor
        yield Pictures(files, {})
        if getattr(processor, "do_image_splitting", False):
            tile = processor.max_image_size["longest_edge"]
            edges = range(processor.size["longest_edge"] - tile, 0, -tile)
            yield from (Pictures(files, {"size": {"longest_edge": edge}}) for edge in edges)
        elif tiles := getattr(processor, "max_patches", None):
            yield from (Pictures(files, {"max_patches": tiles >> halving}) for halving in range(1, tiles.bit_length()))
        elif not hasattr(self._preprocessor, "image_seq_length"):  # With that, an image's token count is fixed.
            side = min(max(sides), _LONGEST_SIDE)
            while (side := side * 3 // 4) >= _SHORTEST_SIDE:
                yield Pictures(within(side), {})


def check_token_ids(samples: Samples, model: ModelFiles) -> None:
    """Refuse samples with a token id that is beyond the model's vocabulary."""
    sequences = [*samples.sequences, *(samples.held_out.sequences if samples.held_out else ())]
    largest, vocabulary = max(map(max, sequences)), model.text_config.get("vocab_size")
    if type(vocabulary) is int and largest >= vocabulary:
        raise Refusal(
            f"the data, or the tokenizer in {model.tokenizer_folder}, gives the token id {largest}, but the model has "
            f"only {vocabulary} embeddings. Use the tokenizer that belongs to the model."
        )
