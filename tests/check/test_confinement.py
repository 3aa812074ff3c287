"""Whatever a script does, the user's files stay as they were, and no tracker hears of it."""

import json
import socket

import pytest

MESSY = """
import os, pathlib, shutil, sqlite3, subprocess, sys
import helper

out, here, home = pathlib.Path(sys.argv[1]), pathlib.Path(__file__).resolve().parent, pathlib.Path.home()
assert open("data/train.txt").read() == "samples" and open("../storage/shared.txt").read() == "shared"
assert (out / "last.pt").read_text() == "precious"
(out / "last.tmp").write_text("new")
os.replace(out / "last.tmp", out / "last.pt")
shutil.rmtree(out / "step-1")
assert [path.name for path in out.iterdir()] == ["last.pt"] and (out / "last.pt").read_text() == "new"
(here / "beside.txt").write_text("new")
(home / ".cache" / "library" / "deep").mkdir()
with open(home / ".cache" / "library" / "log", "a") as log:
    log.write(" and more")
assert (home / ".cache" / "library" / "log").read_text() == "old and more"
with open("../storage/shared.txt", "w") as shared:
    shared.write("new")
os.chmod("data/train.txt", 0o600)
sqlite3.connect("runs.db").execute("create table runs (id)")
subprocess.run("rm data/train.txt && echo new > linked/result.txt", shell=True, check=True)
print("all done")
"""
FILES = {
    "project/train.py": MESSY,
    "project/helper.py": "",
    "project/data/train.txt": "samples",
    "storage/shared.txt": "shared",
    "storage/out/last.pt": "precious",
    "storage/out/step-1/model.pt": "precious",
    "storage/results/result.txt": "precious",
    "home/.cache/library/log": "old",
}


@pytest.mark.parametrize(
    ("method", "user"),
    [("namespaces", "same"), ("namespaces", "nobody"), ("landlock", "nobody"), ("none", "same")],
)
def test_a_script_sees_its_own_writes_and_the_user_sees_none(site, method, user):
    site.write(FILES)
    (site.project / "linked").symlink_to(site.storage / "results")
    if user == "nobody":
        site.give_to_nobody()
    before = site.contents()
    arguments = "--json", "--", site.python, "train.py", site.storage / "out"
    result = (
        site.check("", "--unconfined", *arguments) if method == "none" else site.check(method, *arguments)
    )
    findings = json.loads(result.out)
    assert (findings["output"], findings["confinement"]["method"]) == (["all done"], method)
    assert site.contents() == before


@pytest.mark.parametrize(
    ("method", "line"),
    [("landlock", "subprocess.run(['rm', PATH], check=True)"), ("", "open(PATH, 'w')")],
)
def test_a_write_that_cannot_be_redirected_is_refused_and_not_held_against_the_script(site, method, line):
    script = f"import subprocess\nPATH = {str(site.storage / 'last.pt')!r}\n{line}"
    site.write({"project/train.py": script, "storage/last.pt": "precious"})
    before = site.contents()
    result = site.check(method, *([] if method else ["--unconfined"]), "--", site.python, "train.py")
    assert result.code == 4 and "the check refused a write" in result.out
    assert site.contents() == before


def test_nothing_runs_where_the_kernel_cannot_protect_the_files(site):
    result = site.check("", "--", "touch", site.storage / "ran")
    assert result.code == 2 and "--unconfined" in result.err and not list(site.storage.iterdir())


@pytest.mark.parametrize("method", ["namespaces", "landlock"])
def test_a_server_hears_nothing_of_the_script_nor_of_its_failure(site, method):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
        site.write({"project/train.py": f"import socket\nsocket.create_connection(('127.0.0.1', {port}))"})
        keys = f"notify=['json://127.0.0.1:{port}']", "policy=observe"
        result = site.check(method, *keys, "--", site.python, "train.py")
        assert result.code == 4 and "--network" in result.out
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
