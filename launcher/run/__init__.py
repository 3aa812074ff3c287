"""A run as its folder stores it: the frozen plan, the ledger, and the state that follows from them."""
