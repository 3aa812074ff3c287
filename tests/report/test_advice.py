import pytest
from ledgers import fold, opening, write

from launcher.cli.main import main
from launcher.diagnosis.advice import advice
from launcher.diagnosis.result import Diagnosis
from launcher.policy.rules import Decision
from launcher.report.final_advice import parting_advice
from launcher.run.records import Began, Decided, Ended, Finished

NAN = Diagnosis("nan_loss", "loss is nan", advice="Halve the rate.")
LADDER = [{}, {"lr_scale": 0.5}, {"lr_scale": 0.5, "fp32": True}]


def gave_up(steps, applied=("lr_scale", "fp32"), skipped=(), **fields):
    records = opening(**fields)
    for number, (step, chosen) in enumerate(zip(steps, LADDER, strict=False), 1):
        records += [Began(number, chosen), Finished(number, NAN, step, applied=list(applied))]
    return [*records, Decided(Decision("stop", "", skipped=list(skipped))), Ended("failed", "no remedy", 1)]


def test_it_names_what_did_not_help_and_does_not_recommend_it():
    text = parting_advice(fold(gave_up([80, 150, 90], skipped=["fp32: it is forbidden"])))
    assert "with learning rate ×0.5; with learning rate ×0.5 and fp32 in place of half precision." in text
    assert "Not tried: fp32: it is forbidden." in text and "set_detect_anomaly" in text
    assert "Halve" not in text


def test_a_nan_that_keeps_its_step_points_at_the_data():
    text = parting_advice(fold(gave_up([81, 83, 80])))
    assert "near step 80" in text and "policy.allow=[skip_batches]" in text


@pytest.mark.parametrize("records", [gave_up([80]), gave_up([80, 80], applied=[])], ids=["none", "idle"])
def test_with_no_remedy_in_effect_the_usual_advice_holds(records):
    assert parting_advice(fold(records)) == NAN.advice


def test_a_recipes_own_advice_is_kept():
    config = {"recipe": {"advice": {"nan_loss": NAN.advice}}}
    text = parting_advice(fold(gave_up([80, 80], provenance={"config": config})))
    assert text == "The NaN came even with learning rate ×0.5. Halve the rate."


def test_every_view_gives_it(tmp_path, capfd):
    folder = write(tmp_path, gave_up([80, 80]))
    for verb in ("status", "diagnose", "report"):
        assert main([verb, str(tmp_path)]) == 0
    assert capfd.readouterr().out.count("The NaN came even with") == 2
    assert "The NaN came even with" in folder.report.read_text()


@pytest.mark.parametrize(
    ("cls", "remedies", "gone", "kept"),
    [
        ("cuda_oom", {"expandable_segments": True}, "expandable_segments:True", "no other process"),
        ("ddp_unused_parameters", {"find_unused_parameters": True}, "unused_parameters=True", "freeze"),
        ("cuda_error", {}, "Restart", "CUDA_LAUNCH_BLOCKING"),
    ],
)
def test_no_class_is_advised_what_has_just_failed(cls, remedies, gone, kept):
    failure = Diagnosis(cls, advice=advice(cls))
    first = [*opening(), Began(1), Finished(1, failure)]
    text = parting_advice(fold([*first, Began(2, remedies), Finished(2, failure, applied=list(remedies))]))
    assert gone in parting_advice(fold(first))
    assert text.startswith("It failed again") and gone not in text and kept in text
