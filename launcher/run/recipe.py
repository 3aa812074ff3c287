"""A recipe: the description of one trainer, and of what it needs."""

from dataclasses import dataclass, field

from launcher.checkpoints.schema import Layout


@dataclass
class Switch:
    """How a trainer's own arguments or variables carry out a remedy."""

    args: list[str] = field(default_factory=list)  # appended; `{value}` is the remedy's value
    env: dict[str, str] = field(default_factory=dict)
    multiply: list[str] = field(default_factory=list)  # arguments to multiply by the remedy's factor
    divide: list[str] = field(default_factory=list)


@dataclass
class RequiredPath:
    """A file or folder that a recipe needs, and whose path the user gives in a var."""

    about: str = ""
    holds: list[str] = field(default_factory=list)  # globs that must match inside it


@dataclass
class Needs:
    """What a recipe needs, for the preflight to check. `paths` and `values` are keyed by a var's name."""

    paths: dict[str, RequiredPath] = field(default_factory=dict)
    values: dict[str, str] = field(default_factory=dict)
    modules: list[str] = field(default_factory=list)
    check: str | None = None  # a script for the trainer's interpreter, which prints `problem: TEXT` lines
    gpus: int = 0  # per node
    disk: str | None = None

    @property
    def descriptions(self) -> dict[str, str]:
        """What each required var should be, by its name."""
        return self.values | {name: path.about for name, path in self.paths.items()}


@dataclass
class Recipe:
    """A description of one trainer: its command, checkpoints, progress lines and flags for remedies."""

    name: str = ""
    about: str = ""
    command: list[str] = field(default_factory=list)  # as after `--`
    progress: str | None = None  # a pattern with the groups step, total and loss, each optional
    checkpoints: Layout = field(default_factory=Layout)
    remedies: dict[str, Switch] = field(default_factory=dict)
    forbid: list[str] = field(default_factory=list)
    advice: dict[str, str] = field(default_factory=dict)  # by failure class
    needs: Needs = field(default_factory=Needs)
