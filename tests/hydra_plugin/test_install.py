"""The package as a wheel holds it, away from the checkout."""

import subprocess
import sys
import zipfile

from harness import ROOT


def test_the_plugin_and_the_recipes_come_with_the_wheel(app, tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "--target=wheel", f"--directory={tmp_path}"]
    subprocess.run(build, cwd=ROOT, check=True, capture_output=True)
    site = tmp_path / "site"
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(site)
    app.user.env["PYTHONPATH"] = str(site)  # before the editable install
    app.write("application(lambda cfg: print(sys.modules['hydra_plugins.launch'].__file__))()")

    assert str(site / "hydra_plugins" / "launch.py") in app().out
    assert not (site / "hydra_plugins" / "__init__.py").exists()  # it would hide all other plugins
    assert str(site / "launcher" / "recipes") in app.user("+recipe=dinov2_tiny", "dry_run=true", check=0).out
