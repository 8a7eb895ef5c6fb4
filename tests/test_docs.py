"""The documentation's snippets run, its links lead somewhere, and the example learns."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from .ranks import run_ranks

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def snippets(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def _run_page(rank, page, folder):
    os.chdir(folder)
    namespace = {"__name__": "__main__"}
    for snippet in snippets(page):
        exec(compile(snippet, page.name, "exec"), namespace)


@pytest.mark.parametrize("page", filter(snippets, PAGES), ids=lambda page: page.name)
def test_snippets_run(page, tmp_path):
    run_ranks(1, _run_page, page, tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


def run(*arguments):
    environment = {**os.environ, "DDPNORM_BACKEND": "native", "GLOO_SOCKET_IFNAME": "lo"}
    environment["PYTHONPATH"] = str(ROOT)
    command = [sys.executable, *map(str, arguments)]
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-4000:]
    return result.stdout


def test_the_gan_learns_its_classes_on_two_ranks(tmp_path):
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    output = run(*torchrun, "examples/digits_gan.py", "--steps", 300, "--out", tmp_path)
    assert "backend: native" in output and "all 2 ranks agree" in output
    before, after = map(int, re.findall(r"asked for on (\d+)%", output))
    assert before < 25 and after > 60
    assert (tmp_path / "samples.png").read_bytes().startswith(b"\x89PNG")
