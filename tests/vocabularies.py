"""Character vocabularies for the tests."""

from model.tokenizers.vocabulary import Vocabulary


def characters_of(text, eos_token=None):
    """The text's distinct characters in sorted order, then `eos_token` if one is given."""
    return Vocabulary.of_characters(sorted(set(text)), eos_token)
