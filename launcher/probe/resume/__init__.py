"""Finds out how a script can be told to resume, and tells it so on a restart.

`parsers` reads and feeds the script's own parser, and `methods` a library's `fit` or `train`. `guess_check`
reports what they found, and stops a guess that did not work. The supervisor ranks the options and picks one.
"""
