"""Which options are worth a try, and which call of `fit` a checkpoint belongs to."""

import pytest

from launcher.policy.resume_flags import Option, rank
from launcher.probe.resume.methods import is_same_call


def ranked(*options, **facts):
    return [str(guess) for guess in rank(list(options), **facts)]


@pytest.mark.parametrize(
    ("option", "guesses"),
    [
        (Option("--resume"), ["--resume {checkpoint}"]),
        (Option("--resume", state="passed"), ["--resume {checkpoint}"]),
        (Option("--resume", hints=["latest"]), ["--resume {checkpoint}", "--resume latest"]),
        (Option("--resume", "nothing"), ["--resume"]),
        (Option("--auto_resume", "truth"), ["--auto_resume true"]),
        (Option("--continue_train", "nothing"), ["--continue_train"]),
        (Option("--resume_from_checkpoint"), ["--resume_from_checkpoint {checkpoint}"]),
        (Option("--resumeFrom"), ["--resumeFrom {checkpoint}"]),
        (Option("--start_checkpoint"), ["--start_checkpoint {checkpoint}"]),
        (Option("--ckpt_path"), ["--ckpt_path {checkpoint}"]),
        (Option("--init_from", "choice", choices=["resume"]), ["--init_from resume"]),
        (Option("trainer.resume", "truth", via="hydra"), ["trainer.resume=true"]),
        (Option("ckpt_path", via="hydra"), ["ckpt_path={checkpoint}"]),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_an_option_that_may_resume_is_tried(option, guesses):
    assert ranked(option) == guesses


@pytest.mark.parametrize(
    "option",
    [
        *map(Option, ["--resume-wandb-id", "--resume_epoch", "--pretrained", "--load_pretrained", "--load"]),
        *map(Option, ["--save_checkpoint", "--checkpoint_dir", "--initial-checkpoint", "--init_from"]),
        *map(Option, ["logger.wandb.resume", "model.backbone.ckpt_path", "--dataloader"]),
        Option("--no-resume", "nothing"),
        Option("--checkpoint", "nothing"),
        Option("--checkpoint", hints=["save"]),
        Option("--ckpt_path", state="passed"),
        Option("--ckpt_path", state="default"),
        Option("--resume", "other"),
        Option("--resume", state="on"),
    ],
    ids=lambda option: option.name,
)
def test_any_other_is_not(option):
    assert ranked(option, has_started_over=True) == []


def test_a_path_comes_before_a_switch_and_a_vague_name_is_left_out():
    options = Option("--ckpt_path"), Option("--auto_resume", "nothing"), Option("--resume")
    assert ranked(*options) == ["--resume {checkpoint}", "--auto_resume"]


@pytest.mark.parametrize("sign", [Option("--auto_resume", "truth", "on"), Option("--no-resume", "nothing")])
def test_a_script_that_seems_to_resume_by_itself_gets_to_show_it(sign):
    assert ranked(Option("--resume"), sign) == []
    assert ranked(Option("--resume"), sign, has_started_over=True) == ["--resume {checkpoint}"]


def test_only_a_refusal_to_resume_at_all_stops_the_guessing():
    assert ranked(Option("--resume"), Option("--no-resume", "nothing", "on"), has_started_over=True) == []
    assert ranked(Option("--resume"), Option("--no-resume-opt", "nothing")) == ["--resume {checkpoint}"]


def call(number, **variables):
    return {"number": number, "variables": variables}


def test_a_fold_is_known_by_its_variables_and_not_by_its_turn():
    wanted, others = call(2, fold=1, time=6), [call(1, fold=0, time=5)]
    assert is_same_call(call(1, fold=1, time=7), wanted, others)
    assert not is_same_call(call(1, fold=0, time=7), wanted, others)
    assert not is_same_call(call(2, fold=2, time=7), wanted, others)


def test_the_fold_after_a_finished_one_does_not_get_its_checkpoint():
    wanted = call(1, fold=0) | {"has_ended": True}
    assert is_same_call(call(1, fold=0), wanted, [])
    assert not is_same_call(call(1, fold=1), wanted, [])
