"""`${…}`: what it gives, and how much of it."""

import pytest

from launcher.config.compose import recompose
from launcher.util.errors import UsageError

SITE = "conf/launcher/site.yaml"
LIMIT = "1,000,000 characters and 100,000 values"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("${prefix[1]}-${prefix.0}", "b-a"),
        ("${limits.bytes}", "50G"),
        ("${.which}", "A"),
        ("${env.${vars.which}}", "3"),
        ("${oc.env:NOT_SET,${nodes}}", "3"),
        ("${oc.select:vars.which,no}${oc.select:vars.absent,no}", "Ano"),
        ("x${oc.decode:'[${nodes},b]'}", "x[3, 'b']"),
        ("${oc.dict.keys:env} ${oc.dict.values:env}", "['A'] ['3']"),
        ("${vars.escaped}", "${nodes}"),
    ],
)
def test_omegaconfs_forms(shell, text, expected):
    given = "nodes: 3\nprefix: [a, b]\nenv:\n  A: ${nodes}\nvars:\n  which: A\n  escaped: \\${nodes}"
    shell.write(SITE, f"{given}\n  x: {text}")
    assert shell.plan("-- x").vars["x"] == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("${vars.absent}", "there is no key vars.absent"),
        ("${vars.required}", "there is no key vars.required"),
        ("${nodes.x}", "there is no key nodes.x"),
        ("${vars}", "it refers to itself"),
        ("${oc.env:NOT_SET}", "'NOT_SET' not found"),
        ("${oc.env:}", "oc.env does not take these arguments"),
        ("${eval:1}", "there is no resolver eval"),
        ("${nodes", "Cannot fill in vars.x"),
        ("${oc.env:A," * 500 + "}" * 500, "nested too deeply"),
    ],
    ids=lambda text: text[:20],
)
def test_a_mistake_is_named_with_its_line(shell, text, expected):
    shell.write(SITE, f"vars:\n  required: ???\n  x: {text}")
    message = shell.refusal("-- x")
    assert "line 3" in message and expected in message


@pytest.mark.parametrize(
    "multiply",
    [
        lambda mention: mention * 10,
        lambda mention: "[" + f"'{mention}'," * 10 + "]",
        lambda mention: "{" + "".join(f"k{key}: '{mention}'," for key in range(10)) + "}",
        lambda mention: mention.replace("{", "{oc.select:") * 10,
    ],
    ids=["text", "list", "mapping", "resolver"],
)
def test_values_that_multiply_are_refused(shell, multiply):
    lines = [f"  a{level + 1}: {multiply(f'${{vars.a{level}}}')}" for level in reversed(range(12))]
    shell.write(SITE, "\n".join(["vars:", *lines, "  a0: x"]))
    assert LIMIT in shell.refusal("-- x")


def levels(count):
    return [f"+vars.a{level + 1}=" + f"${{vars.a{level}}}" * 10 for level in range(count)]


def test_the_limit_holds_on_the_command_line_in_setup_and_on_resume(shell):
    plan = shell.plan("+vars.a0=x", *levels(5), "--", "x")
    assert plan.vars["a5"] == "x" * 100_000
    assert LIMIT in shell.refusal("+vars.a0=x", *levels(6), "--", "x")
    assert LIMIT in shell.refusal("+vars.a0=x", *levels(5), "setup=" + "${vars.a5}" * 10, "--", "x")
    with pytest.raises(UsageError, match=LIMIT):
        recompose(plan, levels(12))


def test_each_value_is_worked_out_once(shell):
    assert shell.plan("+vars.a0=", *levels(30), "--", "x").vars["a30"] == ""


def test_resume_fills_in_what_is_new_and_nothing_twice(shell):
    shell.write(SITE, r"vars: {literal: '\${nodes}'}")
    shell.write("conf/launcher/env/more.yaml", "N: ${nodes}")
    plan = shell.plan("nodes=2 -- x")
    assert recompose(plan, ["+vars.n=${nodes}"]).vars == {"literal": "${nodes}", "n": "2"}
    assert recompose(plan, ["+env=more"]).env == {"N": "2"}
