"""Keeps tokens out of what is stored for others or sent away."""

import os
import re
from collections.abc import Callable, Iterator
from functools import lru_cache
from itertools import islice, pairwise
from typing import Any
from urllib.parse import unquote

from launcher.run.plan import Plan

MASK = "***"
SHORTEST = 6  # a shorter value is masked beside its name only: elsewhere it would match by chance
_MAX_SEARCHES = 100  # values that one text gives away and is searched for again, each a pass over it

# These may end a longer word, as in PGPASSWORD.
_ALWAYS = ("secret", "password", "passwd", "passphrase", "apikey", "authtoken", "secretkey", "accesskey")
_AT_THE_END = {
    *("token", "pass", "pw", "pat", "auth", "authorization", "credential", "credentials", "creds"),
    *("webhook", "dsn", "sas", "jwt"),
}
_IF_RANDOM = {"key", "sig", "signature", "cookie"}
_IN_A_QUERY = ("sig", "signature", "token", "key", "keyid", "accessid", "auth", "hmac", "code", "ticket")
_POINTERS = {"file", "path", "dir", "name", "env"}
_KINDS_OF_KEY = {"api", "access", "private", "auth", "account", "license", "secret"}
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

_NUMBER = re.compile(r"\d{1,3}(?:\.\d+)?(?:e-?\d+)?")
_FIELD = re.compile(r"[a-z]+\d{0,3}(?:[_./](?:[a-z]+\d{0,3}|\d{1,3}))+")  # val/top1_accuracy
_STEM = r"token|secret|pass|pwd|key|auth|credential|webhook|(?:pw|creds|sig|signature|sas|jwt|cookie)\b"
_NAME = rf"(?<![\w-])[\w-]{{0,60}}(?:{_STEM})[\w-]{{0,20}}"
_ASSIGNMENT = re.compile(
    rf"""(?P<name>{_NAME})(?:["']?\ ?[=:]\ ?|\ (?!--|{_NAME}=\w))
    (?P<quote>["'])?(?P<value>(?(quote)[^"'\n]{{1,4096}}|[^\s"',;&)\]}}]+))""",
    re.IGNORECASE | re.VERBOSE,
)
_URL = re.compile(r"(?<![\w+])\w{2,20}://[^\s\"']+")
# Also as HTML, JSON and an enclosing URL spell a query.
_PARAMETER = re.compile(
    r"""(?:[?&]|&amp;|\\u0026|%3F|%26)(?P<name>[\w.-]{1,80})(?:=|%3D)
    (?P<value>\{[\w.-]+\}|(?:(?!%26|%3F)[^\s"'<>?&\#\\,;)\]}])+)""",
    re.IGNORECASE | re.VERBOSE,
)
# People leave @ and / in a password unescaped. In `host:80/file@2` there is none.
_LOGIN = re.compile(
    r"""(?<=://)[^\s/:\["]*:(?!(?:\d{1,5}|\{port\})[/?,"'])
    (?P<value>(?:(?!://)[^\s@])*(?:@[^\s/"]*)?)(?=@)""",
    re.VERBOSE,
)
_SELF_EVIDENT = re.compile(
    r"""(?<=://)[\w-]{20,512}(?=@)
    | (?<=Bearer\ )[\w.~+/=-]{8,}
    | (?<=hooks\.slack\.com/)[\w/]+ | (?<=/api/webhooks/)[\w/-]+
    | \b(?:hf_|gh[pousr]_)[A-Za-z0-9]{20,} | \b(?:github_pat_|glpat-|sk-|xox[abpr]-|wandb_v1_)[\w-]{20,}
    | \bA[KS]IA[A-Z0-9]{16}\b""",
    re.VERBOSE,
)


def _looks_random(value: str) -> bool:
    return len(value) >= 12 and bool(re.search(r"\d", value) and re.search(r"[a-zA-Z]", value))


@lru_cache(maxsize=1024)
def _words(name: str) -> tuple[str, ...]:
    return ("", *(word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)))


def _is_secret(name: str, value: str) -> bool:
    """In training, most tokens and keys are no secret: `--eos_token`, `--max_tokens`, `--image_key`."""
    words = _words(name)
    if len(words) == 1 or words[-1] in _POINTERS or value.lower() in ("", "true", "false", "none", "null"):
        return False
    before, last = words[-2:]
    if any(word.endswith("pwd") for word in words):  # a password, or a working directory
        is_bare = len(words) == 2 and last in ("pwd", "oldpwd")
        return not (value[0] in "/.~${" if is_bare else os.path.isabs(value) and os.path.isdir(value))
    if last.endswith(_ALWAYS) or (before, last) == ("webhook", "url"):
        return True
    if last == "token" and value.isdecimal():  # an index into a vocabulary
        return False
    if last == "key" and before in _KINDS_OF_KEY:
        return True
    if name[-1].islower() and (_NUMBER.fullmatch(value) or (last in _IF_RANDOM and _FIELD.fullmatch(value))):
        return False
    if last in _IF_RANDOM and _looks_random(value):
        return True
    is_named = any(word.endswith(_ALWAYS) for word in words)
    return is_named or (last in _AT_THE_END and before not in _NOT_SECRET)


def _is_secret_parameter(match: re.Match[str]) -> bool:
    """In a URL's query a bare `key` or `sig` is a secret, whatever its value looks like."""
    name, value = match["name"], match["value"]
    letters = "".join(_words(name))
    if letters in ("key", "sig", "token") or letters.endswith("signature") or _is_secret(name, value):
        return True
    return letters.endswith(_IN_A_QUERY) and len(value) >= 16 and not _FIELD.fullmatch(value)


def _is_option_value(previous: str, word: str) -> bool:
    option = previous.startswith("-") and "=" not in previous and not word.startswith("--")
    return option and _is_secret(previous, word)


def _secret_option(word: str) -> str | None:
    """The name, if the whole word is NAME=SECRET."""
    name, _, value = word.partition("=")
    return name if re.fullmatch(r"[\w.+-]+", name) and _is_secret(name, value) else None


def _before_value(match: re.Match[str]) -> str:
    return match.string[match.start() : match.start("value")]


def _mask(pattern: re.Pattern[str], is_secret: Callable[[re.Match[str]], bool], text: str) -> str:
    return pattern.sub(lambda match: _before_value(match) + MASK if is_secret(match) else match[0], text)


def _is_given_away(match: re.Match[str]) -> bool:
    """In a traceback `token=args.token` is code, so a name alone does not make a secret there."""
    return _looks_random(match["value"]) and _is_secret(match["name"], match["value"])


def _assigned(text: str) -> Iterator[re.Match[str]]:
    return (match for match in _ASSIGNMENT.finditer(text) if _is_secret(match["name"], match["value"]))


def _in_urls(text: str) -> Iterator[tuple[str, str]]:
    """What an error may repeat without its URL. A word, as in `postgres:postgres@`, would match by chance."""
    if "://" not in text:
        return
    for match in (*_LOGIN.finditer(text), *filter(_is_secret_parameter, _PARAMETER.finditer(text))):
        if _looks_random(value := match["value"]) or value.startswith("{"):
            yield from ((_before_value(match), spelling) for spelling in (value, unquote(value)))


def _secrets(plan: Plan) -> Iterator[tuple[str, str]]:
    """Each secret, after the text that names it."""
    for variables in (os.environ, plan.env, plan.vars, plan.swept):
        for name, value in variables.items():
            if _is_secret(name, value):
                yield f"{name}=", value
            yield from _in_urls(value)
    commands = plan.command, plan.resume_args, plan.prefix, plan.hook, plan.node_check, plan.setup
    for words in (plan.arguments, *commands):
        for previous, word in pairwise(["", *words]):
            if _is_option_value(previous, word):
                yield f"{previous} ", word
            yield from _in_urls(word)
            if option := _secret_option(word):
                yield f"{option}=", word.partition("=")[2]
            for match in _assigned(word):
                yield _before_value(match), match["value"]
    for url in (*plan.notify, *_URL.findall(" ".join(plan.hook))):
        address = url.partition("://")[2] or url
        yield "://", address
        yield from (("", part) for part in re.findall(r"[\w-]+", address) if _looks_random(part))


class Redactor:
    """Knows the secrets of one plan and of this process's environment, and the shapes of common tokens."""

    def __init__(self, plan: Plan) -> None:
        secrets = set(_secrets(plan))
        # `--api-key {k}` makes a secret of the var k.
        values = {secret for _, secret in secrets}
        secrets |= {(f"{name}=", value) for name, value in plan.vars.items() if f"{{{name}}}" in values}
        known = {(name if len(secret) < SHORTEST else "", secret) for name, secret in secrets}
        self._known = sorted(known, key=lambda pair: len(pair[1]), reverse=True)

    def text(self, text: str) -> str:
        for name, secret in self._known:
            text = text.replace(name + secret, name + MASK)
        given_away = list(islice(filter(_is_given_away, _ASSIGNMENT.finditer(text)), _MAX_SEARCHES))
        text = _mask(_PARAMETER, _is_secret_parameter, _LOGIN.sub(MASK, text))
        text = _mask(_ASSIGNMENT, _is_given_away, text)
        for match in given_away:
            text = text.replace(match["value"], MASK)
        return _SELF_EVIDENT.sub(MASK, text)

    def arguments(self, words: list[str]) -> list[str]:
        return [self._argument(previous, word) for previous, word in pairwise(["", *words])]

    def _argument(self, previous: str, word: str) -> str:
        name = word.partition("=")[0]
        if _is_option_value(previous, word):
            return MASK
        if _secret_option(word) or name.lstrip("+") == "notify":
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
