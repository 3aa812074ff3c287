"""`launch -m` over the trainer's own keys."""

import pytest

APPLICATION = "import hydra\n\n@hydra.main(version_base=None)\ndef main(cfg): ...\n"


@pytest.fixture(autouse=True)
def _application(shell):
    shell.write("app.py", APPLICATION)


def test_each_key_is_written_once(shell):
    launch = shell.launch("-m nproc=1,2 -- app.py model.lr=1e-3,0.1 +tag='a,b'", "ids=[0,1]", "+name='1',x")

    assert len(launch.plans) == 16
    first = launch.plans[0]
    assert first.swept == {"nproc": "1", "model.lr": "1e-3", "tag": "a", "name": "1"}
    assert first.command[1:] == [
        "model.lr=1e-3",
        "+tag=a",
        "ids=[0,1]",
        "+name='1'",
        "hydra.run.dir='{run_dir}'",
    ]
    assert len({plan.run_dir for plan in launch.plans}) == 16 and "lr_scale" in first.policy.forbid


def test_a_key_may_have_the_name_of_one_of_ours(shell):
    launch = shell.launch("-m -- python app.py wait=range(2) hydra.run.dir=out/{run_dir}")

    assert [plan.command[2:] for plan in launch.plans] == [
        [f"wait={value}", "hydra.run.dir=out/{run_dir}"] for value in "01"
    ]


def test_another_script_is_swept_if_nothing_else_is(shell):
    launch = shell.launch("-m -- env CUDA_VISIBLE_DEVICES=0,1 python train.py lr=1,2")

    assert [plan.swept for plan in launch.plans] == [{"lr": "1"}, {"lr": "2"}]
    assert launch.plans[0].command[1:] == ["CUDA_VISIBLE_DEVICES=0,1", "python", "train.py", "lr=1"]


@pytest.mark.parametrize(
    "line, runs",
    [
        ("-m +vars.seed=1,2 -- train.py gpus=0,1", 2),
        ("-m +vars.seed=1,2 -- app.py -m gpus=0,1", 2),
        ("-- app.py gpus=0,1", 1),
    ],
)
def test_commas_stay_where_they_may_be_the_scripts(shell, line, runs):
    assert [plan.command[-1] for plan in shell.launch(line).plans] == ["gpus=0,1"] * runs


def test_an_option_with_several_values_shows_how_to_sweep_it(shell):
    assert "+vars.lr=0.1,0.01 before `--`, and {lr}" in shell.launch("-m -- train.py --lr 0.1,0.01").notes[0]


@pytest.mark.parametrize("key", ["model.optimizer.lr", "seed", "experiment", "trainer.max_epochs", "data"])
def test_a_key_before_the_dashes_shows_where_it_goes(shell, key):
    message = shell.refusal(f"-m {key}=1,2 -- app.py")

    assert f"launch -m -- python train.py {key}=A,B" in message and "Did you mean" not in message


def test_too_many_runs_are_refused(shell):
    assert "at most 10000" in shell.refusal("-m -- app.py a=range(200) b=range(200)")
