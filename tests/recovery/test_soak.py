import subprocess
import sys

from harness import ROOT


def test_the_short_form_of_the_chaos_soak(launch):
    arguments = ["--runs=1", "--faults=3", "--healthy=0", "--seed=1"]
    environment = launch.env | {
        "PYTHONPATH": f"{ROOT / 'scripts'}:{ROOT / 'tests'}",
        "TMPDIR": str(launch.cwd),
    }
    soak = subprocess.run([sys.executable, "-m", "chaos", *arguments], env=environment, text=True, stdout=-1)
    assert soak.returncode == 0, soak.stdout
    assert "faults over 1 runs" in soak.stdout
