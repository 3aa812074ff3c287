"""Finding, keeping, moving aside and restoring checkpoints. The probe shares this package."""
