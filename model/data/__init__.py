"""Texts as users save them, and the windows of tokens that training cuts from them.

A file passes through `inputs` (its bytes), `json_rows`, `csv_rows` or `parquet_rows` (its rows) and `columns` (which
field is the text). `records` picks the reader. Commands use `documents` or `examples`.
Only `dataset` imports torch.
"""
