"""Patterns for the lines that give a log its structure, such as tracebacks, progress and start banners.

They are RE2 patterns, matched in the same pass as the signatures.
"""

from enum import Enum


class Mark(Enum):
    TRACEBACK = r"Traceback \(most recent call last\)"
    OUTERMOST = r"in <module>|in _wrap\b"
    EXCEPTION = r"(Error|Exception|Interrupt|Exit)(:|\r?\n|$)"
    PROGRESS = (
        r"\d%\||\d/\d+ \[\d"
        r"|(?i:(\b|_)(steps?|iter(ation)?s?|epochs?|batch|updates)\W{1,12}\d|loss\w*\W{1,8}(\d|nan))"
    )
    START = (
        r"Setting OMP_NUM_THREADS environment variable|nohup: ignoring input|WORLD INFO DICT"
        r"|Starting with JobEnvironment|GPU available: \w+.*used: |were not passed to `accelerate launch`"
        r"|Worker group FAILED.*will restart"
    )
    FINISH = (
        r"(?i:training (is |has |was )?(successfully )?(complete|finished|done|ended))"
        r"|(?i:(finished|done) training)"
        r"|\d exits successfully|'train_runtime'|`Trainer.fit` stopped|Job completed successfully"
        r"|Training time:? \d|epochs completed in|State: COMPLETED"
    )
    REPORT = (
        r"Sending process \d+ closing signal|Unable to shutdown process|\b(rank|host) +: |Root Cause \(first"
        r"|Process \d+ terminated with the following error|Error executing job with overrides|traceback : "
        r"|(\bnranks|(?i:world.?size))\W{1,4}\d"
        r"|Killing subprocess \d|\d exits successfully|exits with return code|srun: error: \S+ tasks? \d"
        r"|Setting OMP_NUM_THREADS environment variable"
    )
