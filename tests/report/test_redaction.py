import pytest

from launcher.plan import Plan
from launcher.redaction import Redactor

SECRET = "correct-horse"


def redactor(**fields):
    return Redactor(
        Plan(**{"name": "n", "run_dir": "/r", "cwd": "/", "command": [], "python": "p", **fields})
    )


@pytest.mark.parametrize(
    "fields",
    [
        {"env": {"WANDB_API_KEY": SECRET}},
        {"vars": {"hubToken": SECRET}},
        {"command": ["train.py", "--hf-token", SECRET]},
        {"command": ["train.py", f"--db.password={SECRET}"]},
        {"command": ["sh", "-c", f"python x.py --api_key {SECRET}; echo"]},
        {"setup": [f"export AWS_SECRET_ACCESS_KEY='{SECRET}'"]},
        {"arguments": [f"+env={{HF_TOKEN:{SECRET}}}"]},
        {"notify": [f"ntfy://{SECRET}"]},
    ],
)
def test_a_secret_of_the_plan_is_masked_wherever_it_turns_up(fields):
    assert redactor(**fields).text(f"401: bad {SECRET}!") == "401: bad ***!"


def test_so_is_one_of_the_environment(monkeypatch):
    monkeypatch.setenv("SOME_SERVICE_TOKEN", SECRET)
    assert redactor().data({"a": [{"b": f"<{SECRET}>"}], "n": 1}) == {"a": [{"b": "<***>"}], "n": 1}


@pytest.mark.parametrize(
    "text, masked",
    [
        ("postgres://me:pw@db/x", "postgres://***@db/x"),
        ("login hf_" + "a" * 30, "login ***"),
        ("Authorization: Bearer abcdefgh.ijk", "Authorization: Bearer ***"),
        ("GET /file?token=a1b2c3d4e5f6g7&x=1", "GET /file?token=***&x=1"),
        ("{'api_key': 'a1b2c3d4e5f6g7'}", "{'api_key': '***'}"),
    ],
)
def test_tokens_that_the_plan_does_not_know(text, masked):
    assert redactor().text(text) == masked


def test_a_short_secret_is_masked_beside_its_name_only():
    words = ["x.py", "--password", "ab", "--token=cd", "notify=[json://h]"]
    known = redactor(command=words)
    assert known.arguments(words) == ["x.py", "--password", "***", "--token=***", "notify=***"]
    assert known.text("x.py --password ab --token=cd: abcd") == "x.py --password *** --token=***: abcd"


def test_the_tokens_and_keys_of_training_are_left_alone():
    words = [
        *("--max_tokens", "100000", "--eos_token", "<|endoftext|>", "--tokenizer", "bert-base-uncased"),
        *("--image_key=pixel_values", "--token_file", "secrets/hub.txt", "--use_auth_token", "--lr", "1e-3"),
    ]
    known = redactor(command=words, env={"TOKENIZERS_PARALLELISM": "false"})
    assert known.arguments(words) == words
    line = "train.py:9: login(token=args.hub_token)  KeyError: 'pixel_values'"
    assert known.text(line) == line
