"""The arguments of a run that the Hydra plugin launched."""

JOB_KEY = "hydra.launcher.job"  # in a job's command, it names the file of its frozen configuration
UNDER_TORCHRUN = ["-m", "torch.distributed.run"]
_IMPLIED = ("name=", "python=", "run_dir=", "cwd=", "wait=true")


def is_marker(word: str) -> bool:
    return word.startswith(f"{JOB_KEY}=")


def is_job(words: list[str]) -> bool:
    """Whether a run's command, or its `launch` arguments, are those of a job of the plugin."""
    return any(map(is_marker, words))


def as_typed(arguments: list[str]) -> list[str] | None:
    """The command that submits the job again, given the run's `launch` arguments. None if it is no such job.

    Those arguments would not do themselves: they name a file in the old run's folder.
    """
    if "--" not in arguments or not is_job(arguments):
        return None
    split = arguments.index("--")
    python, *words = (word for word in arguments[split + 1 :] if not is_marker(word))
    words = words[2:] if words[:2] == UNDER_TORCHRUN else words
    keys = [f"hydra.launcher.{key.lstrip('+')}" for key in arguments[:split] if not key.startswith(_IMPLIED)]
    return [python, *words, "hydra/launcher=launch", *keys, "-m"]
