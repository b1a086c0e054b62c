"""Training: `texts` become a `corpus`, which goes with a `recipe` into a `trainer`.

Prompts with responses go through `chat` and become an `example_corpus` instead.
The trainer's `state` and loss `curve` are kept in a `folder`.
"""
