"""What a tokenizer is built from, and the files that hold it. Nothing here imports torch."""
