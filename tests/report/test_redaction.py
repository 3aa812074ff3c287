import pytest

from launcher.run.plan import Plan
from launcher.run.redaction import Redactor

SECRET = "correct-horse"


def redactor(**fields):
    return Redactor(
        Plan(**{"name": "n", "run_dir": "/r", "cwd": "/", "command": [], "python": "p", **fields})
    )


@pytest.mark.parametrize(
    "fields",
    [
        {"env": {"WANDB_API_KEY": SECRET}},
        {"env": {"DB_PWD": SECRET}},
        {"env": {"MYSQLPASSWORD": SECRET}},
        {"command": ["x", f"Server=h;Uid=me;PWD={SECRET};"]},
        {"vars": {"k": SECRET}, "command": ["x", "--api-key", "{k}"]},
        {"vars": {"k": SECRET}, "env": {"DATA": "https://h/d?sig={k}"}},
        {"vars": {"hubToken": SECRET}},
        {"command": ["train.py", "--hf-token", SECRET]},
        {"command": ["train.py", f"--db.password={SECRET}"]},
        {"command": ["sh", "-c", f"python x.py --api_key {SECRET}; echo"]},
        {"command": ["sh", "-c", f"python x.py --use_auth --password {SECRET}"]},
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
        ("mysql://me@corp:p@s@s@db/x@2", "mysql://***@db/x@2"),
        ("s3://id:ab/cd+e@bucket/x", "s3://***@bucket/x"),
        pytest.param(f"https://aws:{'x' * 2000}@h/simple", "https://***@h/simple", id="a long password"),
        ("https://h/b?sv=2024-11-04&sig=ab%2Bc/d%3D&sp=r", "https://h/b?sv=2024-11-04&sig=***&sp=r"),
        (
            "url: /k?X-Amz-Credential=id%2Fs3&X-Amz-Security-Token=ab&X-Amz-Signature=cd (Caused by",
            "url: /k?X-Amz-Credential=***&X-Amz-Security-Token=***&X-Amz-Signature=*** (Caused by",
        ),
        ("'https://h/o?x-goog-signature=abcdef'", "'https://h/o?x-goog-signature=***'"),
        ("https://h/o?Expires=1&amp;Signature=a~b-c__", "https://h/o?Expires=1&amp;Signature=***"),
        ("https://h/?key=abc&token=123&dl=1", "https://h/?key=***&token=***&dl=1"),
        ("https://h/f?rlkey=abcdefghijklmnopq", "https://h/f?rlkey=***"),
        ("https://h/?next=%2Fb%3Fsig%3Dabc%26sp%3Dr", "https://h/?next=%2Fb%3Fsig%3D***%26sp%3Dr"),
        ("bad signature token=a1b2c3d4e5f6g7", "bad signature token=***"),
        ("login hf_" + "a" * 30, "login ***"),
        ("Authorization: Bearer abcdefgh.ijk", "Authorization: Bearer ***"),
        ("GET /file?token=a1b2c3d4e5f6g7&x=1", "GET /file?token=***&x=1"),
        ("{'api_key': 'a1b2c3d4e5f6g7'}", "{'api_key': '***'}"),
    ],
)
def test_tokens_that_the_plan_does_not_know(text, masked):
    assert redactor().text(text) == masked


def test_the_secrets_of_a_url_are_masked_without_it_too():
    known = redactor(env={"DB": "mysql://me:p%40ssword12345@h/d", "DATA": "https://h/d?sig=abcdef123456"})
    assert known.text("p@ssword12345 and abcdef123456") == "*** and ***"


def test_an_options_secret_is_masked_to_its_end():
    assert redactor(command=["x", "--password=abcdef,g&h"]).text("bad abcdef,g&h!") == "bad ***!"


def test_a_text_may_give_away_any_number_of_secrets():
    text = " ".join(f"token=abcdefgh{number:04}" for number in range(300))
    assert redactor().text(f"{text} abcdefgh0000") == "token=*** " * 300 + "***"


def test_working_directories_are_no_passwords(monkeypatch, tmp_path):
    for name, value in {"PWD": "/now/here", "OLDPWD": "/once/there", "HOST_PWD": str(tmp_path)}.items():
        monkeypatch.setenv(name, value)
    words = ["apptainer", "exec", "--pwd", "/in/container", "/now/here", "/once/there", str(tmp_path)]
    assert redactor(prefix=words).arguments(words) == words


def test_a_short_secret_is_masked_beside_its_name_only():
    words = ["x.py", "--password", "ab", "--token=cd", "notify=[json://h]"]
    known = redactor(command=words)
    assert known.arguments(words) == ["x.py", "--password", "***", "--token=***", "notify=***"]
    assert known.text("x.py --password ab --token=cd: abcd") == "x.py --password *** --token=***: abcd"


def test_the_tokens_and_keys_of_training_are_left_alone():
    words = [
        *("--max_tokens", "100000", "--eos_token", "<|endoftext|>", "--tokenizer", "bert-base-uncased"),
        *("--image_key=pixel_values", "--token_file", "secrets/hub.txt", "--use_auth_token", "--lr", "1e-3"),
        *("--sig", "0.5", "--cls_pw=1.0", "--signature", "serving_default", "--metric_key=val/top1_accuracy"),
        *("hf://datasets/a/b@main", "http://h:8080/model@2", "git+https://h/a/b@v1", "tcp://[::1]:80/a@b"),
        "https://h/d.tar?download=true&sort_key=name&code=en&max_tokens=100000",
    ]
    known = redactor(command=words, env={"TOKENIZERS_PARALLELISM": "false"})
    assert known.arguments(words) == words
    line = "train.py:9: login(token=args.hub_token)  KeyError: 'pixel_values'"
    assert known.text(line) == line
