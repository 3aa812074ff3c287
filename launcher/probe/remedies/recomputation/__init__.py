"""The parts of the remedy `recompute`, which is non-reentrant checkpointing for code that does not expect it.

torch's `checkpoint` calls a block again on its live state, so statistics, counters and caches are updated
twice. Here `replay` calls it on a `snapshot` of its state and `surroundings`, and throws the changes away.
"""
