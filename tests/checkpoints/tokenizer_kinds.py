"""A small tokenizer of each kind that GPT-2s are published with, saved as its own tools save it."""

import json

import sentencepiece
import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, trainers
from transformers import AutoTokenizer, GPT2Config, PreTrainedTokenizerFast

SENTENCES = [
    'The miller said "go", then left. It rained.',
    "Café prices rose; don't ask why!",
    "His ledger dried on the stove, 12 pages of it.",
    "東京 の 天気 は 晴れ",
    "CC(=O)Oc1ccccc1C(=O)O",
]


def _save(folder, tokenizer, trainer, **special_tokens):
    tokenizer.train_from_iterator(SENTENCES, trainer)
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special_tokens).save_pretrained(folder)


def wordpiece(folder):
    """Only a vocab.txt, as Chinese GPT-2s have. A prompt starts with [CLS]."""
    trained = tokenizers.BertWordPieceTokenizer()
    trained.train_from_iterator(SENTENCES, 120, min_frequency=1, show_progress=False)
    trained.save_model(str(folder))
    GPT2Config(tokenizer_class="BertTokenizer").save_pretrained(folder)


def _sentencepiece(path, **options):
    with path.open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(SENTENCES), model_writer=file, hard_vocab_limit=False, minloglevel=2, **options
        )


def unigram(folder):
    """Only a SentencePiece model, as Japanese GPT-2s have."""
    _sentencepiece(folder / "spiece.model", vocab_size=90, pad_id=3)
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "T5Tokenizer", "extra_ids": 0}))


def byte_fallback(folder):
    """SentencePiece's BPE, which spells unknown characters as bytes. A prompt starts with <s>."""
    _sentencepiece(folder / "tokenizer.model", vocab_size=350, model_type="bpe", byte_fallback=True)
    settings = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def word_level(folder):
    """With no decoder, as vocabularies for molecules often are."""
    tokenizer = tokenizers.Tokenizer(models.WordLevel(unk_token="<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    trainer = trainers.WordLevelTrainer(special_tokens=["<unk>", "<eos>"], show_progress=False)
    _save(folder, tokenizer, trainer, unk_token="<unk>", eos_token="<eos>")


def normalizer(folder):
    """Byte-level BPE that folds case, saved with the truncation and padding of its training."""
    tokenizer = tokenizers.Tokenizer(models.BPE())
    tokenizer.normalizer = normalizers.Sequence([normalizers.NFKC(), normalizers.Lowercase()])
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.enable_truncation(4)
    tokenizer.enable_padding(length=40, pad_token="</s>")
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=300, special_tokens=["</s>"], initial_alphabet=alphabet, show_progress=False
    )
    _save(folder, tokenizer, trainer, eos_token="</s>")


def word_suffix(folder):
    """The first GPT's BPE, in which the token before decides whether a space comes next."""
    tokenizer = tokenizers.Tokenizer(models.BPE(unk_token="<unk>", end_of_word_suffix="</w>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.decoder = decoders.BPEDecoder()
    trainer = trainers.BpeTrainer(
        vocab_size=110, special_tokens=["<unk>"], end_of_word_suffix="</w>", show_progress=False
    )
    _save(folder, tokenizer, trainer, unk_token="<unk>")


def start_token(folder):
    """GPT-2's own, with a token put before every text."""
    AutoTokenizer.from_pretrained("openai-community/gpt2", add_bos_token=True).save_pretrained(folder)


KINDS = [wordpiece, unigram, byte_fallback, word_level, normalizer, word_suffix, start_token]


def prompt_ids(theirs, text):
    """transformers' ids, without the tokens that it puts after a text."""
    encoded = theirs(text, return_special_tokens_mask=True)
    ids = encoded["input_ids"]
    added = encoded["special_tokens_mask"]
    return ids[: len(ids) - added[::-1].index(0)]


def decoded(theirs, ids):
    return theirs.decode(ids, clean_up_tokenization_spaces=False)
