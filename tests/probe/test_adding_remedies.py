"""A file under probe/remedies/ is all that a new remedy needs."""

import sys

from launcher.probe import remedies
from launcher.probe.core import Probe
from launcher.shared.events import ProbeSettings


def test_the_files_of_the_remedies_in_force_are_installed_in_order(tmp_path, monkeypatch):
    install = "def install(torch, probe): torch.append(__name__.rpartition('.')[2])\n"
    for name in ("b_common", "c_staged", "d_not_in_force"):
        (tmp_path / f"{name}.py").write_text(install)
    (tmp_path / "a_last.py").write_text(f"INSTALL_LAST = True\n{install}")
    (tmp_path / "a_broken.py").write_text("1 / 0\n")
    monkeypatch.setattr(remedies, "__file__", str(tmp_path / "__init__.py"))
    monkeypatch.setattr(remedies, "__path__", [str(tmp_path)])
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    probe, installed = Probe(), []
    common = {"b_common": 0, "a_last": True, "a_broken": True, "without_a_file": True}
    probe.configure(ProbeSettings(1, str(tmp_path), keep=0, remedies=common, staged={"2": {"c_staged": 0.5}}))
    remedies.install(installed, probe)
    assert installed == ["b_common", "c_staged", "a_last"]
