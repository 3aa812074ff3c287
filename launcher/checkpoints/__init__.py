"""What a run has saved, as its ranks were seen to save it, and how to go back to one of those saves.

The ranks append to a `journal`, the supervisor folds that into a `catalog`, and `restore` acts on it.
"""
