"""The engine: batches many requests into steps of a back end. `model.LLM` and the server are its two clients.

A request is made by `prepare`, runs as one `sequence` for each continuation, and comes back through `client`.
"""
