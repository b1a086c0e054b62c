"""Training: `texts` become a `corpus`, which goes with a `recipe` into a `trainer`.

Its `state` and loss `curve` are kept in a `folder`.
"""
