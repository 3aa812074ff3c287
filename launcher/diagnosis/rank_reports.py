"""Reads what a log says about ranks: the launchers' reports, and ranks named in messages."""

import re

from launcher.diagnosis.lines import Printed

SIGNALLED = re.compile(r"Sending process (\d{1,9}) closing signal")
FORCED = re.compile(r"Unable to shutdown process (\d{1,9}) via")
HOST = re.compile(r"\bhost {1,9}: (\S{1,255})")
RANK = re.compile(r"\brank {1,9}: (\d{1,6}) \(local_rank: (\d{1,6})\)")
SPAWNED = re.compile(r"Process (\d{1,6}) terminated with the following error")
PID = re.compile(r"\(pid: (\d{1,9})\)")
LOCAL_RANK = re.compile(r"\) local_rank: (\d{1,6})")
WORLD_SIZE = re.compile(r"(?:\bnranks|(?i:world.?size))\W{1,4}(\d{1,6})")
DEVICE = re.compile(r"\bGPU (\d{1,3})(?:;| has a total)")
IN_GROUP = re.compile(r"\bRank (\d{1,6})[\],]")  # NCCL's messages count within one process group
NAMED = re.compile(
    r"receive grad for rank (\d{1,6})"
    r"|process (\d{1,6}) terminated with|\] rank (\d{1,6}) stops at|\[rank: (\d{1,6})\]"
)
STOPPED = re.compile(r"Killing subprocess (\d{1,9})")
SUCCEEDED = re.compile(r"Process (\d{1,9}) exits successfully")
GAVE_UP = "exits with return code"
TASKS = re.compile(r"srun: error: \S{1,255} (?:task (\d{1,6})|tasks [\d,-]{1,999}): ")
LAUNCHER = re.compile(
    r"Setting OMP_NUM_THREADS|closing signal|\(local_rank: |Killing subprocess|terminated with the following"
)


class RankReports:
    """Collects the ranks' hosts, which rank failed first, and which were signalled by torchrun."""

    def __init__(self) -> None:
        self.hosts: dict[int, str] = {}
        self.first_failed: int | None = None  # torchrun's "root cause", which is only its guess
        self.world_size = 0  # the largest that the log names
        self.has_launcher = False  # something other than srun started the ranks
        self.has_tasks = False  # srun started more than one
        self._stopped: list[str] = []
        self._succeeded: set[str] = set()
        self._unfinished: int | None = None
        self._global: dict[int, int] = {}
        self._signalled: set[str] = set()
        self._forced: set[str] = set()
        self._host: str | None = None
        self._subject: int | None = None
        self._relaying = self._root_is_next = False

    def take(self, line: Printed) -> None:
        text = line.text
        self.has_launcher = self.has_launcher or bool(LAUNCHER.search(text))
        if found := SIGNALLED.search(text):
            self._signalled.add(found[1])
        elif found := FORCED.search(text):
            self._forced.add(found[1])
        elif found := HOST.search(text):
            self._host = found[1]
        elif found := RANK.search(text):
            self._subject = self._global[int(found[2])] = int(found[1])
            if self._host:
                self.hosts[self._subject] = self._host
            if self._root_is_next:
                self.first_failed, self._root_is_next = self._subject, False
        elif found := SPAWNED.search(text):
            self._subject, self._relaying = int(found[1]), True
        elif "Root Cause (first" in text:
            self._root_is_next = True
        elif "Error executing job" in text:  # Hydra, which cuts the outer frames off
            self._subject, self._relaying = None, True
        elif "traceback : Traceback" in text:
            self._relaying = True
        elif found := STOPPED.search(text):
            self._stopped.append(found[1])
        elif found := SUCCEEDED.search(text):
            self._succeeded.add(found[1])
        elif GAVE_UP in text:
            self._unfinished, self._stopped = self._only_unfinished(), []
        elif found := TASKS.search(text):
            self.has_tasks = self.has_tasks or found[1] != "0"
        elif found := WORLD_SIZE.search(text):
            self.world_size = max(self.world_size, int(found[1]))

    def _only_unfinished(self) -> int | None:
        """The rank that failed under DeepSpeed, if all the others had finished.

        It lists a node's processes in the order of their ranks, and then prints the last one's command,
        whichever failed.
        """
        ranks = [rank for rank, pid in enumerate(self._stopped) if pid not in self._succeeded]
        return ranks[0] if len(ranks) == 1 and len(self._stopped) == self.world_size else None

    def claim_exception(self) -> tuple[bool, int | None]:
        """Whether the exception just read was announced as fatal, and if so, for which rank."""
        relayed, self._relaying = self._relaying, False
        return relayed, self._subject if relayed else None

    def is_about_a_bystander(self, line: Printed) -> bool:
        """Whether the line reports the exit of a rank that torchrun itself ended.

        An exit by SIGKILL counts as torchrun's doing only if torchrun said that it had to force it.
        """
        found = PID.search(line.text)
        ended = self._forced if ": -9 " in line.text else self._signalled
        return found is not None and found[1] in ended

    def rank_in(self, line: Printed) -> int | None:
        if line.text.startswith(("exitcode", "traceback")):
            return self._subject
        if GAVE_UP in line.text:
            return self._unfinished
        return self.rank_of(line, line.rank)

    def rank_of(self, line: Printed, known: int | None) -> int | None:
        if found := NAMED.search(line.text) or (not line.is_global and IN_GROUP.search(line.text)):
            return int(found[found.lastindex or 0])
        return known

    def reported_rank(self, line: Printed) -> int | None:
        """The rank in torchrun's line about an exit status: global if the summary maps it, else local."""
        return self._from_local(LOCAL_RANK.search(line.text))

    def device_rank(self, line: Printed) -> int | None:
        """The rank that would normally use the GPU named in the line."""
        return self._from_local(DEVICE.search(line.text))

    def _from_local(self, found: re.Match[str] | None) -> int | None:
        return self._global.get(int(found[1]), int(found[1])) if found else None


def first_task(reports: list[RankReports], failures: list[Printed]) -> int | None:
    """The rank whose end srun reported first and alone, in a job where each task is one rank."""
    if any(report.has_launcher for report in reports) or not any(report.has_tasks for report in reports):
        return None
    first = next((found for line in failures if (found := TASKS.search(line.text))), None)
    return int(first[1]) if first and first[1] else None
