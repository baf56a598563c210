"""Small random encoders with each kind of head, and encoder-decoder models."""

from functools import cache

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors, trainers

from tests.support.models import CORPUS, VOCABULARY, randomized

_SHAPE = {"vocab_size": VOCABULARY, "hidden_size": 64, "num_hidden_layers": 3, "num_attention_heads": 4}
_SHAPE |= {"initializer_range": 0.1, "max_position_embeddings": 66, "pad_token_id": 1}
_SETTINGS = {
    "bert": {**_SHAPE, "intermediate_size": 128},
    "roberta": {**_SHAPE, "intermediate_size": 128, "type_vocab_size": 1},
    "distilbert": {**_SHAPE, "hidden_dim": 128},
    "t5": {"vocab_size": VOCABULARY, "d_model": 64, "d_kv": 16, "d_ff": 128, "num_layers": 2, "num_decoder_layers": 3},
    "bart": {"vocab_size": VOCABULARY, "d_model": 64, "encoder_layers": 2, "decoder_layers": 3, "init_std": 0.06},
}
SENTENCES = [
    sentence.strip() + "." for sentence in CORPUS.read_text(encoding="utf-8").replace("\n", " ").split(". ")[:60]
]


@cache
def encoder_tokenizer():
    backend = Tokenizer(models.BPE(unk_token="[UNK]"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    marks = ["[CLS]", "[PAD]", "[SEP]", "[UNK]"]
    backend.train([str(CORPUS)], trainers.BpeTrainer(vocab_size=VOCABULARY, special_tokens=marks, show_progress=False))
    backend.post_processor = processors.TemplateProcessing(
        single="[CLS] $A [SEP]", pair="[CLS] $A [SEP] $B:1 [SEP]:1", special_tokens=[("[CLS]", 0), ("[SEP]", 2)]
    )
    named = {f"{mark[1:-1].lower()}_token": mark for mark in marks}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **named)


def build_encoder(class_name, **settings):
    kind = getattr(transformers, class_name)
    torch.manual_seed(0)
    return randomized(kind(kind.config_class(**_SETTINGS[kind.config_class.model_type], **settings)))


def save_encoder(folder, class_name, **settings):
    build_encoder(class_name, **settings).save_pretrained(folder)
    encoder_tokenizer().save_pretrained(folder)
    return folder
