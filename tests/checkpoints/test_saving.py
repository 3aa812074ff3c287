"""A save behaves as it does without the launcher."""

import os
import stat

import pytest

EVERY_TEN = """
    job = Job().resume("out/last.pt")
    for step in job.run(80):
        torch.save(job.state(), "out/last.pt")
"""
SAME = {
    "bytes and mode": """
        os.umask(0o027)
        for _ in Job().run(20):
            torch.save(torch.nn.Linear(2, 2).state_dict(), "out/a.pt")
        print(Path("out/a.pt").read_bytes(), os.stat("out/a.pt").st_mode)
    """,
    "an open descriptor": """
        job = Job()
        with open("out/last.pt", "w+b") as file:
            for step in job.run(30):
                torch.save(job.state(), file.name)
                file.seek(0)
                print(torch.load(file)["step"])
    """,
    "a hard link": """
        job = Job()
        for step in job.run(30):
            torch.save(job.state(), "out/last.pt")
            step == 10 and os.link("out/last.pt", "mine.pt")
            print(torch.load("mine.pt")["step"], os.stat("mine.pt").st_nlink)
    """,
    "the group and the mode": """
        job = Job()
        for step in job.run(30):
            torch.save(job.state(), "out/last.pt")
            if step == 10:
                os.chown("out/last.pt", -1, 4321 if os.geteuid() == 0 else os.getgroups()[-1])
                os.chmod("out/last.pt", 0o604)
            print(os.stat("out/last.pt")[:6:5], os.stat("out/last.pt").st_nlink)
    """,
    "a listing during the save": """
        class Listing:
            def __reduce__(self):
                print(sorted(os.listdir("out")))
                return int, ()
        job = Job()
        for step in job.run(30):
            for name in (step, "last"):
                torch.save(job.state(more=Listing()), f"out/{name}.pt")
    """,
    "special files and bad paths": """
        import threading
        job = Job()
        job.train()
        torch.save(job.state(), os.devnull)
        os.mkfifo("out/pipe")
        reader = threading.Thread(target=lambda: print(open("out/pipe", "rb").read()[:2]))
        reader.start()
        with open("out/pipe", "wb") as pipe:
            torch.save(obj=job.state(), f=pipe)
        reader.join()
        try:
            torch.save(job.state(), "missing/last.pt")
        except (RuntimeError, OSError) as error:
            print(error)
    """,
    "tensors that cannot be read": """
        job = Job()
        job.train()
        odd = [torch.nn.LazyLinear(2), torch.eye(2).to_sparse(), torch.empty(2, 4, device="meta")]
        torch.save([job.state(), odd, torch.nested.nested_tensor([torch.ones(2)])], "out/last.pt")
    """,
    "a sharded tensor": """
        from torch.distributed._shard import sharded_tensor, sharding_spec
        torch.distributed.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=0, world_size=1)
        job = Job()
        job.train()
        shard = sharded_tensor.ones(sharding_spec.ChunkShardingSpec(0, ["rank:0/cpu"]), 2, 4)
        torch.save(job.state(more=shard), "out/last.pt")
        print(os.listdir("out"))
    """,
    "parameters that are swapped": """
        job = Job()
        job.train()
        job.optimizer.zero_grad()
        torch.__future__.set_swap_module_params_on_conversion(True)
        print(job.model.double().bias.dtype)
    """,
    "what the script has let go of": """
        import weakref
        def main():
            job = Job()
            for step in job.run(20):
                logits = torch.zeros(3)
                watched = weakref.ref(logits)
                torch.save(job.state(), "out/last.pt")
                del logits
                print(watched())
        main()
    """,
}


@pytest.mark.parametrize("what", SAME)
def test_the_script_sees_what_it_sees_bare(make_project, what):
    bare, project = make_project("bare").bare(SAME[what]), make_project()
    assert bare.returncode == 0, bare.stderr
    project.go(SAME[what])
    printed = sorted(project.run_dir.glob("attempts/001/*.out"))
    assert "".join(path.read_text() for path in printed) == bare.stdout


def test_a_save_through_a_symlink_keeps_the_link(project):
    real = project.cwd / "scratch" / "real.pt"
    for folder in (real.parent, project.out):
        folder.mkdir()
    (project.out / "last.pt").symlink_to(real)
    project.go(EVERY_TEN + "        os.chmod('out/last.pt', 0o604)", faults="climb@26")
    assert project.origins == [None, 20]
    assert (os.readlink(project.out / "last.pt"), stat.S_IMODE(real.stat().st_mode)) == (str(real), 0o604)


def test_a_mount_without_rename_gets_a_plain_save(project):
    stand_in = """
    real = os.replace
    def replace(old, new):
        if "/out/" in str(new):
            raise OSError(38, "Function not implemented")
        real(old, new)
    os.replace = replace
    """
    project.go(stand_in + EVERY_TEN, faults="climb@26")
    assert project.said("start") == ["0", "20"]


def test_a_save_that_finds_the_disk_full_takes_the_room_of_spare_copies(project):
    project.go(f"""{EVERY_TEN}
    class FullUntilFreed:
        def __reduce__(self):
            if os.listdir("run/kept/spare"):
                raise OSError(28, "No space left on device")
            return int, ()
    job.train()
    torch.save(job.state(more=FullUntilFreed()), "out/last.pt")
    """)
    assert (project.classes(), project.step_in("last.pt")) == ([None], 81)


def test_loading_data_costs_no_file_operation(project):
    script = """
        torch.save({"weight": torch.ones(3), "bias": torch.ones(3)}, "sample.pt")
        job = Job().resume("out/last.pt")
        events = []
        sys.addaudithook(lambda event, _: event.startswith(("open", "os.")) and events.append(event))
        for _ in range(50):
            torch.load("sample.pt")
        print("operations", events.count("open") - 50)
        for step in job.run(20):
            torch.save(job.state(), "out/last.pt")
    """
    project.go(script, faults="kill@15")
    assert all(int(count) <= 5 for count in project.said("operations")), "no more than torch's own imports"


def test_a_bad_data_file_condemns_no_checkpoint(project):
    script = (
        EVERY_TEN
        + """
        if step == 40:
            torch.save(torch.ones(1000), "sample.pt")
            os.truncate("sample.pt", 500)
        step >= 40 and torch.load("sample.pt")
    """
    )
    project.go(script, "limits.attempts=2", check=1)
    assert (project.classes(), project.moved) == (["data_error"] * 2, [])
    assert str(project.cwd / "sample.pt") in project.status()["attempts"][0]["error"]
