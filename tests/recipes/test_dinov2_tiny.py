"""The bundled trainer: the demo's recovery, and its reading of an image folder."""

import json
import runpy

import pytest

from launcher.shared.paths import bundled


def test_overflows_is_rolled_back_and_learns(launch):
    result = launch("+recipe=dinov2_tiny", "nproc=2", f"run_dir={launch.run_dir}", check=0)

    assert launch.classes() == ["nan_loss", None]
    failed, rescued = launch.run().attempts
    assert rescued.began.remedies == {"bf16": True}
    assert 0 < rescued.began.checkpoint.step <= failed.finished.step
    assert f"at step {rescued.began.checkpoint.step}\n" in result.out
    scores = json.loads((launch.run_dir / "out" / "results.json").read_text())
    assert scores["knn"] >= scores["knn_untrained"] + 10


def test_reads_a_folder_of_images(tmp_path, capsys):
    from PIL import Image

    folder = runpy.run_path(str(bundled("recipes") / "dinov2_tiny" / "data.py"))["folder"]
    with pytest.raises(ValueError, match="holds 0 readable images"):
        folder(tmp_path)
    for name, mode, suffix in [("cats", "L", "png"), ("dogs", "RGB", "JPG")]:
        (tmp_path / name).mkdir()
        for number in range(10):
            Image.new(mode, (40 + number, 25), "white").save(tmp_path / name / f"{number}.{suffix}")
    (tmp_path / "cats" / "broken.png").write_text("no image")

    images = folder(tmp_path)

    assert images.pixels.shape == (20, 3, 32, 32)
    assert images.pixels.min() == pytest.approx(1, abs=0.01)
    assert images.labels.tolist() == [0] * 10 + [1] * 10
    assert "broken.png" in capsys.readouterr().err
