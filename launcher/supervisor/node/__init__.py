"""One machine's part of an attempt: starting the trainer, watching its ranks and ending them."""
