"""The command runs a script as Python would, follows its processes, and always reports."""

import functools
import os
import re
import socket
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from .harness import check, script

ROOT = Path(__file__).parents[2]
TRAINS = """
    model = nn.Linear(4, 4)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(5):
        model(torch.ones(4)).sum().backward()
        optimizer.step()
"""


def test_steps_and_exit_statuses(tmp_path):
    status, report = check("--steps", 2, script(tmp_path, TRAINS))
    assert status == 0 and "no problems found in 2 optimizer steps" in report
    status, report = check(script(tmp_path, "faulty('Net')"))
    assert status == 1 and "1 problem found" in report
    status, report = check(script(tmp_path, "sys.exit(len(sys.argv))"), "--steps", "-m")
    assert status == 3 and "the script failed" in report and "nothing was checked" in report
    for arguments in ([], ["--steps", "0", tmp_path], ["absent.py"]):
        with pytest.raises(SystemExit, match="2"):
            check(*arguments)


def test_a_traceback_starts_in_the_script(tmp_path, capsys):
    assert check(script(tmp_path, "1 / 0"))[0] == 1
    assert re.findall(r'File ".*/(.*)"', capsys.readouterr().err) == ["train.py"]


def test_modules_packages_folders_and_archives(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (folder := tmp_path / "trainable").mkdir()
    source = f"{TRAINS}\n    assert sys.modules[__name__].model is model and __name__ == '__main__'"
    script(tmp_path, source, "training.py")
    with zipfile.ZipFile(tmp_path / "train.zip", "w") as archive:
        archive.write(script(folder, source, "__main__.py"), "__main__.py")
    for program in (["-m", "training"], ["-m", "trainable"], [folder], [tmp_path / "train.zip"]):
        status, report = check(*program)
        assert status == 0 and "in 5 optimizer steps" in report
    assert check("-m", "no_such_training")[0] == 1


def test_the_line_is_the_users_own(tmp_path, monkeypatch):
    """One library was installed in a folder of its own, and the other is a checkout."""
    for home, package in (("target", "installed"), ("checkout", "mmengine")):
        (tmp_path / home / package).mkdir(parents=True)
        source = "def run(function, *args, **kwargs):\n    return function(*args, **kwargs)"
        (tmp_path / home / package / "runner.py").write_text(source)
        monkeypatch.syspath_prepend(tmp_path / home)
    (tmp_path / "target/installed-1.0.dist-info").mkdir()
    source = """
        import installed.runner as a, mmengine.runner as b
        model = nn.BatchNorm1d(4)
        a.run(b.run, model, torch.ones(2, 4) / 0)
        del sys.modules["mmengine"], sys.modules["mmengine.runner"]
    """
    report = check(script(tmp_path, source))[1]
    assert re.search(r"Line: .*train.py:\d+: a.run\(b.run", report), report
    assert "Here `model` is runner.model" in report


def test_a_child_keeps_its_own_sitecustomize_and_a_foreign_one_is_named(tmp_path, monkeypatch):
    """The child's torch is an empty file, on which ddpnorm can't run."""
    (tmp_path / "sitecustomize.py").write_text("status = 7")
    (tmp_path / "torch.py").touch()
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    child = "import sys, torch; sys.exit(sys.modules['sitecustomize'].status)"
    source = f"assert subprocess.call([sys.executable, '-c', {child!r}]) == 7"
    status, report = check(script(tmp_path, source))
    assert status == 0 and "a child process could not be checked" in report
    assert os.environ["PYTHONPATH"] == str(tmp_path)


def test_the_readme_shows_a_real_report(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    readme = (ROOT / "README.md").read_text()
    source, shown = re.search(
        r"(# train.py\n.*?)```.*?(ddpnorm check: .*?)```", readme, re.S
    ).groups()
    Path("train.py").write_text(source)
    status, report = check("train.py")
    # The script has no seed.
    assert (status, re.sub(r"[\d.]+%", "%", report)) == (1, re.sub(r"[\d.]+%", "%", f"\n{shown}"))


@functools.cache
def port_for(file):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def start(file, *options, **variables):
    environment = {**os.environ, "PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"}
    environment["TMPDIR"] = str(file.parent)
    environment |= {
        "GLOO_SOCKET_IFNAME": "lo",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port_for(file)),
    }
    return subprocess.Popen(
        [sys.executable, "-m", "ddpnorm", "check", *options, file.name],
        cwd=file.parent,
        env=environment | variables,
        text=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
    )


def run(file, *options):
    output, errors = (process := start(file, *options)).communicate()
    assert output.count("ddpnorm check:") == 1 and "Traceback" not in errors, output + errors
    assert "could not reach" not in output, output
    return process.returncode, output


@pytest.mark.slow
def test_every_thread_child_and_exit_handler_counts_whatever_happens_to_the_output(tmp_path):
    source = """
        class Subclass(multiprocessing.Process):
            def run(self):
                faulty("InSubclass")

        def late():
            time.sleep(1)
            assert sys.modules["__main__"].late is late
            faulty("InThread")

        if sys.argv[1:] == ["child"]:
            faulty("InSubprocess")
        elif __name__ == "__main__":
            import builtins
            faulty("InMain")
            if (pid := os.fork()) == 0:
                faulty("InFork")
                os._exit(0)
            os.waitpid(pid, 0)
            with multiprocessing.get_context("fork").Pool(1) as pool:
                pool.map(faulty, ["InPool"])
            Subclass().start()
            multiprocessing.get_context("spawn").Process(target=faulty, args=["InSpawn"]).start()
            subprocess.run([sys.executable, __file__, "child"], check=True)
            imports_torch = "import sys; exit('torch' in sys.modules)"
            subprocess.check_call([sys.executable, "-c", imports_torch])
            threading.Thread(target=late).start()
            atexit.register(faulty, "AtExit")
            unclosed = open("log", "w")
            unclosed.write("kept")
            print("finished")
            builtins.print = None
            sys.stdout.close()
    """
    status, output = run(script(tmp_path, source))
    assert status == 1 and output.startswith("finished\n") and "failed" not in output
    assert set(re.findall(r"\(Linear\) in (\w+)", output)) == {
        *("InMain", "InFork", "InPool", "InSubclass", "InSpawn", "InSubprocess"),
        *("InThread", "AtExit"),
    }
    assert (tmp_path / "log").read_text() == "kept"


@pytest.mark.slow
def test_a_sound_script_that_closes_its_output_and_exits_at_once(tmp_path):
    status, output = run(script(tmp_path, f"{TRAINS}\n    os.close(1)\n    os._exit(0)"))
    assert status == 0 and "no problems found in 5 optimizer steps" in output


RANKS = """
    def work(rank, steps=3):
        dist.init_process_group("gloo", rank=rank, world_size=2)
        model = nn.parallel.DistributedDataParallel(nn.Linear(4, 2))
        optimizer = torch.optim.SGD(model.parameters(), 0.1 * (1 + rank))
        for x in torch.randn(steps, 8, 4):
            model(x).sum().backward()
            optimizer.step()
        if rank == 1:
            faulty("OnRank1")
        return model
"""


@pytest.mark.slow
def test_ranks_that_the_script_spawns(tmp_path):
    source = f"{RANKS}\n    if __name__ == '__main__': torch.multiprocessing.spawn(work, (9,), 2)"
    status, output = run(script(tmp_path, source), "--steps", "3")
    assert status == 1 and "1 problem found in 3 optimizer steps" in output
    assert "differ between ranks" in output and "Seen: 2 ranks" in output


@pytest.mark.slow
def test_ranks_that_part_before_one_of_them_fails(tmp_path):
    source = f"""{RANKS}
    model = work(rank := int(os.environ["RANK"]))
    dist.barrier()
    dist.destroy_process_group()
    assert rank == 0
    """
    file = script(tmp_path, source)
    ranks = [start(file, RANK=str(rank)) for rank in range(2)]
    first, second = (process.communicate()[0] for process in ranks)
    assert "2 problems found" in first and "OnRank1" in first
    assert "the script failed on rank 1" in second and "could not reach" not in second
    assert [process.returncode for process in ranks] == [1, 1]


@pytest.mark.slow
def test_a_rank_that_fails_while_rank_0_waits_for_it_reports(tmp_path):
    source = f"""{RANKS}
    model = work(rank := int(os.environ["RANK"]))
    assert rank == 0
    time.sleep(600)
    """
    file = script(tmp_path, source)
    first, second = (start(file, RANK=str(rank)) for rank in range(2))
    try:
        output = second.communicate()[0]
    finally:
        first.kill()
        first.communicate()
    assert second.returncode == 1 and "OnRank1" in output
    assert "the script failed on rank 1" in output and "rank 0 failed or had not ended" in output


@pytest.mark.slow
def test_ranks_that_lightning_starts(tmp_path):
    source = """
        import lightning

        class Module(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.automatic_optimization = False
                self.net = nn.Sequential(nn.utils.spectral_norm(nn.Linear(4, 4)), nn.Tanh())

            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), 0.01)

            def training_step(self, batch):
                output = checkpoint(self.net, batch, use_reentrant=False)
                self.manual_backward(output.sum(), retain_graph=True)
                output.square().sum().backward()
                self.optimizers().step()

            def validation_step(self, batch):
                self.net(batch)

        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", **quiet)
        torch.manual_seed(0)
        batches = torch.utils.data.DataLoader(torch.randn(64, 4), 8)
        trainer.fit(Module(), batches, batches)
    """
    status, output = run(script(tmp_path, source), "--steps", "3")
    assert status == 1 and "2 problems found in 3 optimizer steps" in output
    assert "net.0 (Linear) in Module" in output and "`model` is the LightningModule" in output
    assert "Trainer(strategy=ddpnorm.lightning.DDPStrategy())" in output
    assert "Seen: 2 ranks" in output and "failed" not in output
