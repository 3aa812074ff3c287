"""Ranks the options of a script's parser by how likely they are to make it resume. Pure.

A name only suggests what to try. The verified start of the next attempt decides whether it was right.
"""

import re
from dataclasses import dataclass, field

from launcher.shared.resume_orders import METHODS

CHECKPOINT = "{checkpoint}"
# An option is considered only if every word of its name is among these. That leaves out `--resume-wandb-id`,
# `--resume_epoch`, `--load_pretrained` and `--save_checkpoint`, and whatever else we have not thought of.
_NOUNS = {"checkpoint", "ckpt"}
_VERBS = {"resume", "continue", "restore", "load", "start"}
_FILLERS = {"from", "path", "file", "auto", "train", "training", "run", "last", "latest", "state"}
_FOLDERS = {"dir", "folder"}
_NEGATIONS = {"no", "not", "dont", "disable", "skip"}
# The groups of a Hydra config whose keys are about the training, and not about a logger or a backbone.
_GROUPS = {"train", "training", "trainer", "checkpoint", "checkpointing", "ckpt", "run", "experiment", "fit"}


@dataclass
class Option:
    """An option of the script's parser, as the probe reports it."""

    name: str
    takes: str = "value"  # or nothing, truth, choice, other
    # unset; on (true, or a word such as `latest`); off (by the user); passed or default (it has a value)
    state: str = "unset"
    hints: list[str] = field(default_factory=list)  # of resume, load, save and latest: what its help mentions
    choices: list[str] = field(default_factory=list)  # those that are about resuming
    via: str = "argparse"
    program: str = ""


@dataclass(frozen=True)
class Guess:
    """A way to tell a script to resume. Ledgers store it, so its fields cannot be renamed."""

    via: str  # argparse, click, hydra, or a key of `METHODS`
    program: str  # the name of the script's file
    name: str
    value: str | None = CHECKPOINT  # None: it is a switch

    @property
    def is_path(self) -> bool:
        return self.value == CHECKPOINT

    @property
    def is_method(self) -> bool:
        return self.via in METHODS

    def __str__(self) -> str:
        if self.is_method:
            return f"{METHODS[self.via]}({self.name}={self.value})"
        separator = "=" if self.via == "hydra" else " "
        return self.name if self.value is None else f"{self.name}{separator}{self.value}"


def rank(options: list[Option], has_started_over: bool = False) -> list[Guess]:
    """The guesses that are worth an attempt, the likeliest first.

    There are none if the options suggest that the script resumes by itself, unless it `has_started_over`.
    """
    if any(map(_is_refusal, options)) or (not has_started_over and any(map(_resumes_unasked, options))):
        return []
    scored = [(score, option) for option in options if (score := _score(option))]
    scored.sort(key=lambda each: (-each[0], len(each[1].name)))
    # A name without "resume" in it is tried only if there is no better one.
    best = [option for score, option in scored if score > 1] or [option for _, option in scored[:1]]
    return [Guess(each.via, each.program, each.name, value) for each in best for value in _values(each)]


def _words(option: Option) -> set[str]:
    """The words of its name, or none if it is in a group that is about something else."""
    *groups, name = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", option.name).lower().lstrip("-").split(".")
    name = name.replace("autoresume", "auto_resume")
    return set(re.split(r"[-_]+", name)) if _GROUPS.issuperset(groups) else set()


def _is_negation(option: Option) -> bool:
    words = _words(option)
    return bool(words & _NEGATIONS) and words - _NEGATIONS - _FILLERS == {"resume"}


def _is_about_resuming(option: Option) -> bool:
    words = _words(option)
    return bool(words & {"resume", "continue"}) and words <= _VERBS | _NOUNS | _FILLERS | _FOLDERS


def _is_refusal(option: Option) -> bool:
    """Whether the user has told the script not to resume."""
    return (
        option.state == "on" if _is_negation(option) else option.state == "off" and _is_about_resuming(option)
    )


def _resumes_unasked(option: Option) -> bool:
    return _is_negation(option) or (_is_about_resuming(option) and option.state in ("on", "default"))


def _score(option: Option) -> int:
    """0 for an option that must not be tried."""
    words = _words(option)
    if option.takes == "other" or option.state in ("on", "off"):
        return 0
    if _is_about_resuming(option):
        # A path says which checkpoint, so it also serves a script that makes a new folder at each start.
        return 2 + (option.takes == "value" and not words & _FOLDERS) + 2 * ("resume" in words)
    if option.takes == "choice":
        return 2 * ("resume" in option.choices and words == {"init", "from"})
    # With a value already, such an option names where to save, or the weights to begin with.
    if option.takes != "value" or option.state != "unset" or not words <= _VERBS | _NOUNS | _FILLERS:
        return 0
    if words & _VERBS or "resume" in option.hints:
        return int(bool(words & _NOUNS or words & {"from", "restore"} or "resume" in option.hints))
    return int(bool(words & _NOUNS) and "save" not in option.hints)


def _values(option: Option) -> list[str | None]:
    if option.takes == "choice":
        return [*option.choices[:1]]
    if option.takes != "value":
        return [None if option.takes == "nothing" else "true"]
    return [CHECKPOINT, "latest"] if "latest" in option.hints and _is_about_resuming(option) else [CHECKPOINT]
