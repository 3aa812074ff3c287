"""How the cluster is configured."""

from functools import cache

from launcher.slurm.commands import SlurmError, ask

_PATIENCE = 10.0


@cache
def settings() -> dict[str, str]:
    """The settings of slurm.conf, by name. Empty where SLURM cannot be asked."""
    try:
        lines = ask("scontrol", "show", "config", timeout=_PATIENCE).splitlines()
    except SlurmError:
        return {}
    return {name.strip(): value.strip() for name, _, value in (line.partition("=") for line in lines)}
