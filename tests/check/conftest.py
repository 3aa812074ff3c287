import hashlib
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import pytest
from harness import PATIENCE, ROOT, Result

NOBODY = 65534
# A stand-in for a kernel that offers less than this one: the better methods are not tried.
WITH_METHODS = """
import sys
from launcher.check import sandbox
from launcher.cli.main import main
sandbox.METHODS = tuple(sys.argv[1].split())
sys.exit(main(["check", *sys.argv[2:]]))
"""


class Site:
    """A user's project, home, storage and temporary folder, side by side."""

    def __init__(self, root):
        self.root, self.python, self.user = root, sys.executable, None
        self.project, self.home, self.storage, self.tmp = (
            root / name for name in ("project", "home", "storage", "tmp")
        )
        for folder in (self.project, self.home, self.storage, self.tmp):
            folder.mkdir()
        self.env = {"PATH": os.environ["PATH"], "HOME": str(self.home), "TMPDIR": str(self.tmp)}

    def write(self, files):
        for name, text in files.items():
            (self.root / name).parent.mkdir(parents=True, exist_ok=True)
            (self.root / name).write_text(text)

    def give_to_nobody(self):
        """Our own interpreter may lie in root's home, so the system's stands in for it."""
        self.python, self.user = "/usr/bin/python{}.{}".format(*sys.version_info), NOBODY
        self.env["PYTHONPATH"] = f"{ROOT}:{sysconfig.get_path('purelib')}"
        trial = [self.python, "-c", "import launcher, msgspec"]
        if os.geteuid() or not os.path.exists(self.python) or self.start(trial, cwd="/").wait():
            pytest.skip("needs root, and an interpreter that another user can run")
        for path in (self.root, *self.root.rglob("*")):
            os.lchown(path, NOBODY, NOBODY)

    def contents(self):
        def state(path):
            status = path.lstat()
            digest = hashlib.sha256(path.read_bytes()).hexdigest() if path.is_file() else None
            return status.st_mode, status.st_mtime_ns * (path != self.tmp), digest

        return {str(path): state(path) for path in self.root.rglob("*")}

    def start(self, argv, cwd=None):
        who = {"user": self.user, "group": self.user, "extra_groups": []} if self.user else {}
        pipes = dict.fromkeys(("stdout", "stderr"), subprocess.PIPE)
        return subprocess.Popen(argv, cwd=cwd or self.project, env=self.env, text=True, **pipes, **who)

    def check(self, methods, *arguments):
        with self.start([self.python, "-c", WITH_METHODS, methods, *map(str, arguments)]) as process:
            result = Result(None, *process.communicate(timeout=PATIENCE))
        result.code = process.returncode
        print(result.text)
        if result.code == 2 and methods and "cannot keep a script" in result.err:
            pytest.skip(result.err)
        return result


@pytest.fixture
def site():
    root = Path(tempfile.mkdtemp()).resolve()  # pytest's own folders are closed to other users
    yield Site(root)
    shutil.rmtree(root)
