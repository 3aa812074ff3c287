"""The probe's notes tell the report which rows of a CSV file belong to a run's result."""

from launcher.report.measurements import measure
from launcher.run.status_check import survey_under


def test_rows_from_before_the_run_and_from_its_abandoned_steps_do_not_count(project):
    (project.cwd / "log.csv").write_text("step,loss,older,abandoned\n99,9,9,\n")
    (project.cwd / "other.csv").write_text("step,other\n1,1\n")
    script = """
        job = Job().resume("out/last.pt")
        for step in job.run(40, every=1):
            with open("log.csv", "a") as log:
                print(step, 1 / step, "", 9 if step == 25 and once("row") else "", sep=",", file=log)
            if step % 10 == 0:
                torch.save(job.state(), "out/last.pt")
    """
    project.go(script, faults="nan@27")
    metrics = measure(survey_under(project.run_dir)[0]).metrics
    assert metrics == {"loss": (1 / 40, 40, str(project.cwd / "log.csv"))}
    assert "25,0.04,,9\n" in (project.cwd / "log.csv").read_text()
