"""Keeps tokens out of what is stored for others or sent away."""

import os
import re
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

from launcher.plan import Plan

MASK = "***"
SHORTEST = 6  # a shorter value is masked beside its name only: elsewhere it would match by chance

_ALWAYS = {"secret", "password", "passwd", "passphrase", "apikey", "authtoken", "pgpassword"}
_AT_THE_END = {"token", "pass", "pat", "auth", "authorization", "credential", "credentials", "webhook", "dsn"}
_POINTERS = {"file", "path", "dir", "name", "env"}
_KINDS_OF_KEY = {"api", "access", "private", "auth", "account", "license"}
_VOCABULARY = {
    "pad",
    "eos",
    "bos",
    "unk",
    "sep",
    "cls",
    "class",
    "mask",
    "stop",
    "placeholder",
    "initializer",
}
_NOT_SECRET = _VOCABULARY | {"max", "min", "per", "forward", "backward", "single", "low", "high"}

_NAME = r"(?<![\w-])[\w-]{0,60}(?:token|secret|pass|key|auth|credential|webhook)[\w-]{0,20}"
_ASSIGNMENT = re.compile(
    rf"""(?P<name>{_NAME})(?:["']?\ ?[=:]\ ?|\ )
    (?P<quote>["'])?(?P<value>(?(quote)[^"'\n]{{1,4096}}|[^\s"',;&)\]}}]+))""",
    re.IGNORECASE | re.VERBOSE,
)
_URL = re.compile(r"(?<![\w+])\w{2,20}://[^\s\"']+")
_SELF_EVIDENT = re.compile(
    r"""(?<=://)[^\s/@:]{0,256}:[^\s/@]{1,512}(?=@) | (?<=://)[\w-]{20,512}(?=@)
    | (?<=Bearer\ )[\w.~+/=-]{8,}
    | (?<=hooks\.slack\.com/)[\w/]+ | (?<=/api/webhooks/)[\w/-]+
    | \b(?:hf_|gh[pousr]_)[A-Za-z0-9]{20,} | \b(?:github_pat_|glpat-|sk-|xox[abpr]-|wandb_v1_)[\w-]{20,}
    | \bA[KS]IA[A-Z0-9]{16}\b""",
    re.VERBOSE,
)


def _looks_random(value: str) -> bool:
    return len(value) >= 12 and bool(re.search(r"\d", value) and re.search(r"[a-zA-Z]", value))


def _is_secret(name: str, value: str) -> bool:
    """In training, most tokens and keys are no secret: `--eos_token`, `--max_tokens`, `--image_key`."""
    words = ["", *(word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name))]
    if len(words) == 1 or words[-1] in _POINTERS or value.lower() in ("", "true", "false", "none", "null"):
        return False
    before, last = words[-2:]
    if last == "token" and value.isdecimal():  # an index into a vocabulary
        return False
    if last == "key" and (before in _KINDS_OF_KEY or _looks_random(value)):
        return True
    if words[-2:] == ["webhook", "url"]:
        return True
    return bool(_ALWAYS.intersection(words)) or (last in _AT_THE_END and before not in _NOT_SECRET)


def _is_option_value(previous: str, word: str) -> bool:
    option = previous.startswith("-") and "=" not in previous and not word.startswith("--")
    return option and _is_secret(previous, word)


def _assigned(text: str) -> Iterator[re.Match[str]]:
    return (match for match in _ASSIGNMENT.finditer(text) if _is_secret(match["name"], match["value"]))


def _secrets(plan: Plan) -> Iterator[tuple[str, str]]:
    """Each secret, after the text that names it."""
    for variables in (os.environ, plan.env, plan.vars, plan.swept):
        yield from ((f"{name}=", value) for name, value in variables.items() if _is_secret(name, value))
    for words in (plan.arguments, plan.command, plan.resume_args, plan.prefix, plan.hook, plan.setup):
        for previous, word in pairwise(["", *words]):
            if _is_option_value(previous, word):
                yield f"{previous} ", word
            for match in _assigned(word):
                yield word[match.start() : match.start("value")], match["value"]
    for url in (*plan.notify, *_URL.findall(" ".join(plan.hook))):
        address = url.partition("://")[2] or url
        yield "://", address
        yield from (("", part) for part in re.findall(r"[\w-]+", address) if _looks_random(part))


class Redactor:
    """Knows the secrets of one plan and of this process's environment, and the shapes of common tokens."""

    def __init__(self, plan: Plan) -> None:
        known = {(name if len(secret) < SHORTEST else "", secret) for name, secret in _secrets(plan)}
        self._known = sorted(known, key=lambda pair: len(pair[1]), reverse=True)

    def text(self, text: str) -> str:
        for name, secret in self._known:
            text = text.replace(name + secret, name + MASK)
        # In a traceback `token=args.token` is code, so a name alone does not make a secret here.
        for value in {match["value"] for match in _assigned(text) if _looks_random(match["value"])}:
            text = text.replace(value, MASK)
        return _SELF_EVIDENT.sub(MASK, text)

    def arguments(self, words: list[str]) -> list[str]:
        return [self._argument(previous, word) for previous, word in pairwise(["", *words])]

    def _argument(self, previous: str, word: str) -> str:
        name, _, value = word.partition("=")
        if _is_option_value(previous, word):
            return MASK
        if re.fullmatch(r"[\w.+-]+", name) and (_is_secret(name, value) or name.lstrip("+") == "notify"):
            return f"{name}={MASK}"
        return self.text(word)

    def data(self, value: Any, name: str = "") -> Any:
        """Nested dictionaries, lists and scalars, as in JSON."""
        if isinstance(value, dict):
            return {key: self.data(item, str(key)) for key, item in value.items()}
        if isinstance(value, list):
            words = all(isinstance(item, str) for item in value)
            return self.arguments(value) if words else [self.data(item) for item in value]
        if isinstance(value, str):
            return MASK if _is_secret(name, value) else self.text(value)
        return value
