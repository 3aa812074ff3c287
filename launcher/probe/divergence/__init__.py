"""Detects that training has diverged, and decides whether that ends the rank.

`nan_watch` decides. `skipped_updates` covers a model that stays finite because no update reaches it,
`trials` recognises the models that a script may abandon, and `bad_batch` looks for the cause.
"""
