"""The subcommands of `launch`. Each is the module of that name in `launcher.cli`.

They are listed here, below `cli`, so that the message about a malformed override can suggest one too.
"""

VERBS = ("check", "diagnose", "status", "logs", "stop", "resume", "report", "recipes", "completion")
