"""Reads a log's progress bars and loss lines: how far training moved, and whether the loss ended as NaN."""

import re

from launcher.diagnosis.lines import Printed

COUNTER = re.compile(
    r"(?<!\d)\d{1,12} ?/ {0,9}\d{1,12}|(?:step|iter|epoch|batch|update)\w{0,9}\W{1,12}\d[\d.]{0,12}", re.I
)
NOT_TRAINING = re.compile(
    r"wandb:|download|upload|loading|fetching|extracting|Map\b|Namespace\(|\bmax_|--\w", re.I
)
LOSS = re.compile(r"loss\w{0,30}\W{1,8}\d", re.I)
NAN_LOSS = re.compile(
    r"(?<![\w/.])(?:total[_ ]|train(?:ing)?[_/]|lm )?(?<!val )(?<!eval )loss\W{1,8}(?:tensor\()?nan\b"
    r"|'loss': 0\.0, 'grad_norm': nan",
    re.I,
)
NAN_TERM = re.compile(r"(?<!val_)(?<!eval_)loss\w{0,30}\W{1,8}nan\b|\d {2,20}nan {2,20}\d.{0,200}\d%\|", re.I)


class ProgressLines:
    """Counts the lines that show a new training step, and keeps the latest ones with a NaN loss."""

    def __init__(self) -> None:
        self.steps = 0
        self.nan: list[Printed] = []  # lines with a NaN in some loss, since the last one without
        self.nan_steps = 0  # how many of those show the whole loss as NaN
        self._seen: set[tuple[str, ...]] = set()

    def take(self, line: Printed) -> None:
        text = line.text[:2000]
        if NOT_TRAINING.search(text):
            return
        # A bar is redrawn as it closes, and every rank may print the same step: neither is progress.
        position = tuple(COUNTER.findall(text)) or (text,)
        moved = position not in self._seen
        self._seen.add(position)
        self.steps += moved
        whole = "nan" in text.lower() and NAN_LOSS.search(text)
        if whole or NAN_TERM.search(text):
            self.nan.append(line)
            self.nan_steps += bool(whole and moved)
        elif self.nan and moved and (LOSS.search(text) or "loss" not in self.nan[-1].text.lower()):
            self.nan, self.nan_steps = [], 0

    def skip(self, steps: int) -> None:
        self.steps += steps

    def restart(self) -> None:
        self._seen.clear()
