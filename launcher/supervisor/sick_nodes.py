"""Decides whether a failure is a node's fault, and whether a node is fit for the next attempt."""

from dataclasses import dataclass, replace

from launcher.diagnosis.advice import advice
from launcher.diagnosis.classes import DIVERGENCES, SCHEDULER_CLASSES, FailureClass
from launcher.diagnosis.result import Diagnosis, Line
from launcher.run.plan import Plan
from launcher.supervisor.node.interface import Check, Health, Node, Outcome
from launcher.supervisor.run_log import RunLog

# These need their own response, whatever the state of the node.
UNCHANGED = ("cancelled", "user_error", "index_out_of_range", *DIVERGENCES, *SCHEDULER_CLASSES)
NO_DEVICE_ADVICE = (
    "The run has trained before, so the fault lies with this node's driver or GPU. Run on another node, and "
    "report this one to the administrators."
)


@dataclass
class SickNodes:
    """Asks the nodes about their health, between two attempts."""

    plan: Plan
    nodes: list[Node]
    log: RunLog

    def blame(self, failure: Diagnosis, outcomes: list[Outcome], has_trained: bool) -> Diagnosis:
        """The failure as a node's fault if there is evidence for that, and otherwise as it is."""
        if failure.cls in UNCHANGED:
            return failure
        for outcome in outcomes:
            if outcome.survivor:
                summary = f"Process {outcome.survivor} on {outcome.host} has survived SIGKILL."
                return _as_fault(failure, "node_failure", summary, outcome.host)
        if has_trained and failure.cls == "environment" and "no_device" in failure.facts:
            failure = replace(failure, cls="gpu_hardware", advice=NO_DEVICE_ADVICE)
        is_between_gpus = failure.cls in ("hang", "network", "native_crash") and "nccl" in failure.facts
        if failure.cls in ("cuda_error", "gpu_hardware") or is_between_gpus:
            for host, health in self._ask("gpus"):
                failure.evidence += [Line(f"{host}: {remark}") for remark in health.remarks]
                if health.fault:
                    return _as_fault(failure, "gpu_hardware", f"On {host}, {health.fault}", host)
        return failure

    def unfit(self) -> list[str]:
        """The hosts that fail the site's check."""
        hosts = []
        for host, health in self._ask("site") if self.plan.node_check else ():
            for text in (*health.remarks, *filter(None, [health.fault])):
                self.log.note(f"on {host}, {text}", warning=True)
            hosts += [host] if health.fault else []
        return hosts

    def _ask(self, check: Check) -> list[tuple[str, Health]]:
        for node in self.nodes:
            node.check_health(check)
        return [(node.host, node.health()) for node in self.nodes]


def _as_fault(failure: Diagnosis, cls: FailureClass, summary: str, host: str) -> Diagnosis:
    if failure.cls == cls and failure.host == host:
        return replace(failure, evidence=[*failure.evidence, Line(summary)])
    return replace(
        failure,
        cls=cls,
        summary=summary,
        host=host,
        rank=failure.rank if failure.host == host else None,
        advice=advice(cls),
        echoes=[failure.summary, *failure.echoes][:3],
    )
