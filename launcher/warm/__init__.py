"""Warm restarts: a fork server imports the trainer's libraries once, and forks torchrun and the ranks.

The cold ranks of an attempt write `import_notes`, from which `preload` works out what to import. The `server`
imports that through `importer`. A restart then runs a small `client` in place of each Python process, and
`fork` and `program` turn a fork of the server into that process.
"""
