"""Judges from a rehearsal how the script is resumed, watched and rolled back. Pure."""

import msgspec

from launcher.check.findings import Finding
from launcher.check.observations import Observations
from launcher.checkpoints import journal
from launcher.checkpoints.verify import PROBLEMS
from launcher.policy import remedies, resume_flags
from launcher.run.plan import Plan
from launcher.run.replay import Attempt
from launcher.shared import events
from launcher.shared.events import of_type

NOT_SEEN = "not seen in this short run"
ESSENTIAL = ("resume", "nan_watch", "rollback")
SAY_HOW = (
    "Say how it resumes, as in resume_args='--resume {checkpoint}', or have it load its newest checkpoint."
)


def judge(seen: Observations, plan: Plan) -> list[Finding]:
    return [
        _resume(seen),
        _checkpoints(seen),
        _autosave(seen, plan),
        _stop_signal(seen, plan),
        _loss(seen),
        _nan_watch(seen, plan),
        _rollback(seen),
    ]


def _step(attempt: Attempt) -> int:
    return (attempt.finished.step or 0) if attempt.finished else 0


def _restart(seen: Observations, number: int | None) -> Attempt | None:
    """The first attempt after this one that really trained."""
    sound = (each for each in seen.after(number) if not (each.guessed_wrong or each.is_refused))
    return next(filter(_step, sound), None)


def _source(attempt: Attempt) -> str:
    return "an autosave" if attempt.landed else "its own checkpoint"


def _how(attempt: Attempt) -> str | None:
    return next((each.how for each in reversed(attempt.resumed.values())), None)


def _stop(attempt: Attempt | None) -> str | None:
    """Why the policy ended the run after this attempt, if it did."""
    if not (attempt and attempt.decision and attempt.decision.action == "stop"):
        return None
    if attempt.diagnosis and attempt.diagnosis.cls == "cancelled":
        return None
    skipped = dict.fromkeys(each.rpartition(": ")[2] for each in attempt.decision.skipped)
    return attempt.decision.reason + (f" ({'; '.join(skipped)})" if skipped else "")


def _resume(seen: Observations) -> Finding:
    first, second = seen.attempt(seen.interrupted), _restart(seen, seen.interrupted)
    if reason := _stop(first):
        return Finding("resume", "forbidden", f"the run ends there: {reason}", "policy=default restarts it.")
    if not (first and second):
        return Finding("resume", "not_seen", NOT_SEEN)
    lead = f"interrupted at step {_step(first):,}, it"
    if second.landed or (_how(second) == journal.RESUMED and second.from_step):
        return Finding(
            "resume", "works", f"{lead} went on from {_source(second)} of step {second.from_step:,}"
        )
    if _how(second) == journal.FRESH:
        return Finding(
            "resume", "gap", f"{lead} started over", "Close the gap in its checkpoints or in autosave."
        )
    if _how(second) == journal.WEIGHTS_ONLY:
        return Finding("resume", "gap", f"{lead} loaded only its weights, and began its schedule again")
    return Finding("resume", "not_seen", f"{lead} went on from a state that the launcher could not place")


def _checkpoints(seen: Observations) -> Finding:
    name = "checkpoints"
    offered = [each for each in seen.after(seen.interrupted) if each.began.checkpoint]
    wrong = [each.diagnosis.summary for each in offered if each.guessed_wrong and each.diagnosis]
    tried = [each for each in offered if each.resumed and not each.guessed_wrong]
    if attempt := next((each for each in tried if _how(each) == journal.RESUMED), None):
        step, guess = list(attempt.resumed.values())[-1].step, attempt.began.guess
        is_guessed = guess and attempt.finished and attempt.finished.guess
        aid = f", given `{guess}`, which the launcher guessed" if is_guessed else ""
        return Finding(name, "works", f"it loaded its own of step {step:,}{aid}; verified by its state")
    is_partial = any(PROBLEMS["weights"] in summary for summary in wrong)
    if is_partial or any(_how(each) == journal.WEIGHTS_ONLY for each in tried):
        advice = "Save and load the optimizer, the scheduler and the step too."
        return Finding(name, "gap", "its own resume loads only the weights", advice)
    if wrong or any(_how(each) == journal.FRESH and not each.began.prefers_autosave for each in tried):
        return Finding(name, "gap", ". ".join(["it saves, but did not load what it saved", *wrong]), SAY_HOW)
    if seen.every(events.CheckpointSaved):
        return Finding(name, "not_seen", f"it saves; a restart from that was {NOT_SEEN}")
    if seen.has_finished:
        return Finding(name, "gap", "it ran to its end, and saved nothing that the launcher can see")
    text = f"{NOT_SEEN}: it saved none in {seen.steps:,} steps{_likely_guess(seen)}"
    return Finding(
        name, "not_seen", text, "Check again with an option that makes it save sooner, or a longer --time."
    )


def _likely_guess(seen: Observations) -> str:
    for report in seen.every(events.ResumeOptions)[:1]:
        for guess in resume_flags.rank(msgspec.convert(report.options, list[resume_flags.Option]))[:1]:
            return f"; it has `{guess}`, which is untried"
    return ""


def _autosave(seen: Observations, plan: Plan) -> Finding:
    name, fallback = "autosave", "A restart has only the script's own checkpoints, so let it save often."
    if plan.autosave.every == "never":
        return Finding(name, "forbidden", "autosave.every is never")
    attempts = seen.run.attempts
    landings = [landed for each in attempts for landed in each.landed.values()]
    refusals = [each.diagnosis.summary for each in attempts if each.is_refused and each.diagnosis]
    obstacles = [
        *(each.unavailable.get(name) for each in seen.every(events.Abilities)),
        *(each.reason for each in seen.every(events.AutosaveStopped)),
    ]
    if reason := next(filter(None, [*refusals, *obstacles]), None):
        return Finding(name, "gap", reason, fallback)
    hindrances = [
        f"it cannot pass step {each.step:,}, as {each.reason}" for each in seen.every(events.AutosaveHindered)
    ]
    if landings:
        first = landings[0]
        how = f"but not exactly: {first.difference}" if first.difference else "and the next step was exact"
        return Finding(
            name, "works", "; ".join([f"it landed on step {first.step:,}, {how}", *hindrances[:1]])
        )
    saves = seen.events.get(seen.interrupted or 0, [])
    failures = [each.failure for each in of_type(saves, events.Autosaved)]
    if reason := next(filter(None, [*hindrances, *failures]), None):
        return Finding(name, "gap", reason, fallback)
    if any(not each.is_late for each in of_type(saves, events.Autosaved)):
        return Finding(name, "not_seen", f"one was made; a landing on it was {NOT_SEEN}")
    return Finding(name, "not_seen", NOT_SEEN)


def _stop_signal(seen: Observations, plan: Plan) -> Finding:
    name, signal, own = "stop_signal", plan.stop_signal, seen.events.get(seen.interrupted or 0)
    if own is None:
        return Finding(name, "not_seen", NOT_SEEN)
    handled = min((each.time for each in of_type(own, events.SignalHandled)), default=None)
    saves = [each for each in of_type(own, events.CheckpointSaved) if handled and each.time >= handled]
    if saves:
        return Finding(name, "works", f"it saved a checkpoint of step {saves[-1].step:,} after {signal}")
    text = f"it handles {signal}, but saved nothing" if handled else f"it does not save on {signal}"
    if (restart := _restart(seen, seen.interrupted)) and restart.landed:
        return Finding(name, "not_needed", f"{text}; the launcher autosaves first")
    advice = (
        "A preemption loses the steps since its last save. If it saves on another signal, set stop_signal."
    )
    return Finding(name, "gap", text, advice) if restart else Finding(name, "not_seen", text)


def _loss(seen: Observations) -> Finding:
    if seen.has_losses:
        return Finding(
            "loss", "works", "the launcher reads it, to notice a collapse and to date a divergence"
        )
    advice = "A collapse will go unnoticed. The launcher reads the scalar on which `backward` is called."
    return Finding("loss", "gap", "the launcher saw steps, but no loss", advice)


def _nan_watch(seen: Observations, plan: Plan) -> Finding:
    name, attempt = "nan_watch", seen.attempt(seen.poisoned)
    if reason := next(
        filter(None, (each.unavailable.get(name) for each in seen.every(events.Abilities))), None
    ):
        return Finding(name, "gap", reason, "Have the script raise an error when its loss is not finite.")
    if not (attempt and attempt.finished):
        return Finding(name, "ready", "the weights can be read; a NaN was not tried")
    diagnosis = attempt.diagnosis
    if diagnosis and "nan_loss" in (diagnosis.cls, *diagnosis.related):
        return Finding(
            name, "works", f"NaN put into its weights ended the attempt at step {_step(attempt):,}"
        )
    if diagnosis and diagnosis.cls != "cancelled":
        text = f"NaN put into its weights was taken for {diagnosis.cls}: {diagnosis.summary}"
        return Finding(name, "gap", text, "A divergence may get the wrong remedy.")
    text = "NaN was put into its weights, and the check ended before it was noticed, or the script mended it"
    return Finding(name, "not_seen", text)


def _rollback(seen: Observations) -> Finding:
    name, failed, after = "rollback", seen.attempt(seen.poisoned), _restart(seen, seen.poisoned)
    if reason := _stop(failed):
        return Finding(name, "forbidden", f"a NaN ends the run: {reason}", "policy=default rolls it back.")
    if not (failed and failed.decision and failed.decision.action == "rollback" and after):
        return Finding(name, "not_seen", NOT_SEEN)
    if after.diagnosis and after.diagnosis.cls != "cancelled":
        return Finding(name, "gap", f"it failed again after the rollback: {after.diagnosis.summary}")
    added = {key: value for each in failed.decision.added.values() for key, value in each.items()}
    remedy = f", with {' and '.join(remedies.spell(added))}" if added else ""
    if after.from_step:
        return Finding(name, "works", f"it went back to {_source(after)} of step {after.from_step:,}{remedy}")
    restart = _restart(seen, seen.interrupted)
    # It can resume, but the loss of so few steps has looked like a climb.
    if restart and (restart.from_step or 0) > (failed.decision.before or 0):
        return Finding(name, "ready", f"it went back to the start{remedy}, as no save was early enough")
    return Finding(name, "gap", f"it started over{remedy}", "A rollback needs a script that can be resumed.")
