"""Between attempts: which checkpoint to go on from, and the least that must move for that."""
