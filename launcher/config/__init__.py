"""Turns the command line and the YAML files into a `Plan` for each run.

`compose` drives these steps:

1. `overrides` parses the KEY=VALUE words and expands a sweep.
2. `config_files` merges the files that `search_path` finds, and the overrides are applied on top.
3. `interpolation` fills in `${…}`.
4. `tree` converts the result, which is still text, to `Settings`.
5. `freeze` resolves paths, counts and deadlines, and returns the `Plan`.

`preflight` then checks that the plan can start.
"""
