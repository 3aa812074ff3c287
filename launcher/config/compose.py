"""Builds the plans that a command line asks for. Nothing is written to disk."""

import argparse
import dataclasses
import itertools
import json
import os
from datetime import datetime
from typing import Any, NoReturn

import msgspec

from launcher.config import freeze, interpolation, naming, overrides, trainer_keys
from launcher.config.config_files import ConfigFiles
from launcher.config.launch import Launch, protect_swept_rate
from launcher.config.overrides import Override
from launcher.config.settings import CALL_KEYS, Settings
from launcher.config.tree import Tree, merge, typed
from launcher.run.plan import Plan, Source
from launcher.run.redaction import Redactor
from launcher.shared.paths import bundled
from launcher.slurm import allocation
from launcher.util import yamlfile
from launcher.util.errors import UsageError, nearest


class _Parser(argparse.ArgumentParser):
    def __init__(self) -> None:
        super().__init__(add_help=False, allow_abbrev=False)
        self.add_argument("-h", "--help", action="store_true")
        self.add_argument("-m", "--multirun", action="store_true")
        self.add_argument("-c", "--cfg", choices=["job"])
        self.add_argument("-p", "--package")
        self.add_argument("--resolve", action="store_true")  # as in Hydra; we always resolve
        self.add_argument("-cd", "--config-dir", action="append", default=[])

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message[0].upper()}{message[1:]}.")


def compose(argv: list[str]) -> Launch | None:
    """The runs that `argv` asks for, or None if it only asked to print the help or the settings."""
    _check_text(argv)
    split = argv.index("--") if "--" in argv else len(argv)
    command = argv[split + 1 :]
    flags, words = _Parser().parse_known_args(argv[:split])
    files = ConfigFiles(flags.config_dir)
    if flags.help:
        print(_help(files))
        return None
    elements = overrides.expand(_only_overrides(words), flags.multirun, files.groups)
    now = datetime.now()
    trees = [_tree(files, element, command, now) for element in elements]
    if flags.cfg:
        _print_settings(typed(trees[0], Settings), flags.package)
        return None
    first = typed(trees[0], Settings)
    launch = Launch([], "", flags.multirun, first.dry_run, first.wait, first.detach)
    variants = [trainer_keys.Variant(command)]
    if launch.sweep:
        sweeps_ours = any(override.swept for override in elements[0])
        variants, launch.notes = trainer_keys.expand(command, len(elements), sweeps_ours)
    runs = list(itertools.product(zip(elements, trees, strict=True), variants))
    roots, default_root = set(), ""
    for index, ((element, tree), variant) in enumerate(runs):
        swept = {override.key: override.spelling for override in element if override.swept}
        for key in swept.keys() & {"executor", "parallel", *CALL_KEYS}:
            raise UsageError(f"{key} holds for the whole sweep, and cannot be swept.")
        command, swept = variant.command, swept | variant.swept
        settings = _settings(tree, command, element)
        # The folder's name must be free of secrets, and only a plan reveals those. So freeze a draft first.
        draft = freeze.freeze(settings, command, os.getcwd(), os.getcwd(), now)
        redactor = Redactor(draft)
        name = naming.run_name(draft, redactor)
        default_root = default_root or naming.default_run_dir(name, first, command, now)
        roots.add(run_dir := freeze.absolute(settings.run_dir or default_root, os.getcwd()))
        if launch.sweep:
            run_dir = os.path.join(run_dir, naming.element_name(index, len(runs), swept, redactor))
        source = Source(_plain(tree), command, files.extra)
        plan = freeze.freeze(settings, command, run_dir, os.getcwd(), now)
        arguments = [f"--config-dir={folder}" for folder in files.extra] + [item.word for item in element]
        arguments += ["--", *command] if command else []
        launch.plans.append(
            dataclasses.replace(plan, name=name, swept=swept, arguments=arguments, source=source)
        )
    launch.root = os.path.commonpath(roots)
    launch.apply_sweep_rules()
    return launch


def recompose(plan: Plan, words: list[str]) -> Plan:
    """Apply further overrides to a saved plan, for `launch resume`.

    Whatever they do not affect keeps its value, even if the config files have changed since the launch.
    """
    _check_text(words)
    now = datetime.now()
    if plan.limits.deadline and plan.limits.deadline <= now.timestamp():
        plan = dataclasses.replace(plan, limits=dataclasses.replace(plan.limits, deadline=None))
    if not words:
        return plan
    files = ConfigFiles([folder for folder in plan.source.config_dirs if os.path.isdir(folder)])
    (element,) = overrides.expand(_only_overrides(words), False, files.groups)
    for key in {"run_dir", "recipe"} & {override.key for override in element}:
        raise UsageError(f"A run cannot change its {key}. Launch a new one.")
    # A deadline such as 8h counts from the moment at which it is typed.
    before = tree = merge(plan.source.settings, {"limits": {"deadline": None}})
    for selection in filter(files.selects, element):
        tree = merge(
            {key: value for key, value in tree.items() if key != selection.key}, files.option(selection)
        )
    tree = overrides.apply(tree, [override for override in element if not files.selects(override)])
    tree = interpolation.resolve(tree, now)
    command = plan.source.command if plan.source.settings else plan.command
    old = _refreeze(plan, before, command, [], now)
    new = _refreeze(plan, tree, command, element, now)
    changed = msgspec.convert(_patch(msgspec.to_builtins(plan), old, new), Plan)
    if any(override.key == "limits.deadline" for override in element):
        changed.limits.deadline = new["limits"]["deadline"]
    changed.arguments = [*plan.overrides, *words, *plan.arguments[len(plan.overrides) :]]
    changed.source = dataclasses.replace(plan.source, settings=_plain(tree), command=command)
    return changed


def _refreeze(plan: Plan, tree: Tree, command: list[str], element: list[Override], now: datetime) -> Tree:
    settings = _settings(tree, command, element)
    fresh = freeze.freeze(settings, command, plan.run_dir, plan.launched_in or plan.cwd, now)
    fresh.name = naming.run_name(fresh, Redactor(fresh))
    fresh.swept = plan.swept
    protect_swept_rate(fresh)
    return msgspec.to_builtins(fresh)


def _patch(current: Any, old: Any, new: Any) -> Any:
    """A three-way merge: `current`, changed wherever `new` differs from `old`."""
    if not all(isinstance(value, dict) for value in (current, old, new)):
        return current if old == new else new
    kept = {key: value for key, value in current.items() if key in new or key not in old}
    changed = {key for key in new if key not in old or old[key] != new[key]}
    return kept | {key: _patch(current.get(key), old.get(key), new[key]) for key in changed}


def _check_text(words: list[str]) -> None:
    for word in (*words, os.getcwd()):
        try:
            word.encode()
        except UnicodeEncodeError:
            raise UsageError(f"{os.fsencode(word)!r} is not UTF-8 text.") from None


def _only_overrides(words: list[str]) -> list[str]:
    if option := next((word for word in words if word.startswith("-")), None):
        hint = nearest(option, ("--help", "--multirun", "--cfg", "--config-dir"))
        if (key := option.lstrip("-").replace("-", "_")) in CALL_KEYS:
            hint = f" Did you mean {key}=true?"
        raise UsageError(f"There is no option {option}.{hint or ' A command and its options go after `--`.'}")
    return words


def _tree(files: ConfigFiles, element: list[Override], command: list[str], now: datetime) -> Tree:
    tree = files.compose([override for override in element if files.selects(override)])
    # Inside the user's own SLURM allocation, run there, unless the command line itself asks for a new job.
    asked = any(override.key == "executor" for override in element) and tree.get("executor") == "slurm"
    if (granted := allocation.defaults()) and not asked:
        tree = merge(tree, {"executor": "local", "nodes": str(granted["nodes"])})
    elif command and os.path.basename(command[0]) == "srun" and tree.get("executor") != "slurm":
        tree = merge(tree, {"executor": "slurm", "wait": "true"})  # srun too makes a job, and waits for it
    tree = overrides.apply(tree, [override for override in element if not files.selects(override)])
    return interpolation.resolve(tree, now)


def _settings(tree: Tree, command: list[str], element: list[Override]) -> Settings:
    """The typed settings, with the `nodes` and `nproc` that the command states."""
    settings = typed(tree, Settings)
    shape = freeze.shape(settings, command, {override.key for override in element})
    stated = typed(shape, Settings)
    return dataclasses.replace(settings, **{key: getattr(stated, key) for key in shape})


def _plain(tree: Tree) -> Tree:
    return json.loads(json.dumps(tree))


def _print_settings(settings: Settings, package: str | None) -> None:
    shown = msgspec.to_builtins(settings)
    for key in package.split(".") if package else ():
        if not isinstance(shown, dict) or key not in shown:
            raise UsageError(f"--package: there is no key {package}.")
        shown = shown[key]
    print(yamlfile.dump(shown), end="")


def _help(files: ConfigFiles) -> str:
    groups = [f"  {group}: {', '.join(options)}" for group, options in files.groups.items()]
    return "\n".join([(bundled("conf") / "help.txt").read_text(encoding="utf-8"), "Config groups:", *groups])
