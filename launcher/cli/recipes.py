"""`launch recipes`: the recipes that can be found from here, and what each needs."""

import argparse
from collections.abc import Iterator

from launcher.config.config_files import ConfigFiles
from launcher.config.settings import Settings
from launcher.config.tree import typed
from launcher.util.errors import UsageError


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="launch recipes", description="List the recipes and what each needs."
    )
    parser.add_argument(
        "-cd", "--config-dir", action="append", metavar="DIR", help="a further folder to look in"
    )
    files = ConfigFiles(parser.parse_args(argv).config_dir)
    for name in files.groups["recipe"]:
        try:
            settings = typed(files.recipe(name), Settings)
        except UsageError as error:
            print(f"{name}: cannot be read. {error}")
        else:
            print(f"{name}: {settings.recipe.about}", *_needs(settings), sep="\n    ")
    return 0


def _needs(settings: Settings) -> Iterator[str]:
    needs = settings.recipe.needs
    about = needs.descriptions
    for name, value in settings.vars.items():
        if value is None:
            yield f"needs vars.{name}" + (f": {about[name]}" if about.get(name) else "")
    if needs.modules:
        yield f"needs python= with {', '.join(needs.modules)}"
    resources = {
        "GPUs": needs.gpus,
        "SLURM": settings.executor == "slurm",
        f"{needs.disk} of disk": needs.disk,
    }
    if any(resources.values()):
        yield "needs " + ", ".join(name for name, needed in resources.items() if needed)
    if defaults := [f"vars.{name}={value}" for name, value in settings.vars.items() if value is not None]:
        yield "takes " + " ".join(defaults)
