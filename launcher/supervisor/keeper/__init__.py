"""Between attempts: finds the run's checkpoints, chooses one and puts it where the script will look."""

from launcher.supervisor.keeper.keeper import Keeper, Review

__all__ = ["Keeper", "Review"]
