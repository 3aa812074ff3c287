"""The append-only, versioned record of a run. All state is a fold over it."""
