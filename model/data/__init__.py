"""Texts as users save them, and the windows of tokens that training cuts from them."""
