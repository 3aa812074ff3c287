"""Decides between attempts which checkpoint to resume from, and moves as few files as that needs.

`torn` finds incomplete saves, and `blame` the checkpoint behind a failed restart. `choice` and `restart` pick
the next one, and `undo` moves the files. `declared` covers what only a recipe's patterns name.
"""
