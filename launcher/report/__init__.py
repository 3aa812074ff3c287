"""How a run explains itself: on the terminal, in a page and in notifications."""
