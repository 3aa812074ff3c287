"""The subprocess that sends one notification to the Apprise URLs and the user's hook.

It reads its request from stdin and prints any problems to stdout. It runs in its own session, so that it can
kill a hook that hangs.
"""

import json
import os
import re
import signal
import subprocess
import sys
import time
from threading import Thread
from typing import Any

KINDS = {"succeeded": "success", "failed": "failure", "lost": "failure"}
# Chat services would turn these, when they come from a log, into a call to everyone in the channel.
_MENTION = re.compile(r"(?<=@)(?=everyone|here|channel|all\b)|(?<=<)(?=[!@#])")


def report_problem(problem: str) -> None:
    os.write(1, f"{problem}\n".encode(errors="replace"))


def notify(urls: list[str], event: dict[str, Any]) -> None:
    try:
        import apprise
    except ImportError:
        return report_problem("needs Apprise: pip install 'launcher[notify]'")
    title, body = (_MENTION.sub("\u200b", event[key]) for key in ("title", "text"))
    kind = apprise.NotifyType(KINDS.get(event["event"], "warning"))

    def send(service: apprise.Apprise, scheme: str) -> None:
        if not service.notify(body, title, kind, body_format=apprise.NotifyFormat.TEXT):
            report_problem(f"was not accepted at the {scheme} URL.")

    senders = []
    for url in urls:
        service, scheme = apprise.Apprise(), url.partition("://")[0] if "://" in url else "given"
        if service.add(url):
            senders.append(Thread(target=send, args=(service, scheme)))
            senders[-1].start()
        else:
            report_problem(f"was not sent: Apprise does not understand the {scheme} URL.")
    for sender in senders:
        sender.join()


def call(hook: list[str], cwd: str, event: dict[str, Any]) -> None:
    line = f"{json.dumps(event)}\n"
    try:
        code = subprocess.run(hook, input=line, text=True, cwd=cwd, stdout=subprocess.DEVNULL).returncode
    except OSError as error:
        return report_problem(f"did not reach the hook {hook[0]}: {error.strerror}.")
    if code:
        report_problem(f"made the hook exit with status {code}.")


def deliver(request: dict[str, Any], seconds: float) -> None:
    channels = []
    if request["hook"]:
        channels.append(Thread(target=call, args=(request["hook"], request["cwd"], request["event"])))
    if request["urls"]:
        channels.append(Thread(target=notify, args=(request["urls"], request["event"])))
    deadline = time.monotonic() + seconds
    for channel in channels:
        channel.start()
    for channel in channels:
        channel.join(max(0, deadline - time.monotonic()))
    if any(channel.is_alive() for channel in channels):
        report_problem(f"was given up after {seconds:g} s without an answer.")


if __name__ == "__main__":
    try:
        request = json.load(sys.stdin)
        deliver(request, request["seconds"])
    finally:
        if os.getpgrp() == os.getpid():
            os.killpg(os.getpid(), signal.SIGKILL)  # also ends a hung hook, and a hook's children
