"""The `launch` command: its entry point in `main`, and one module for each subcommand (verb)."""
