"""The documentation's snippets run, its links lead somewhere, and the example learns."""

import doctest
import inspect
import operator
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import ddpnorm

from .ranks import run_ranks

ROOT = Path(__file__).parents[1]
TORCHRUN = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
TORCHRUN += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]


def snippets(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def _run_page(rank, page, folder):
    os.chdir(folder)
    namespace = {"__name__": "__main__"}
    for snippet in snippets(page):
        exec(compile(snippet, page.name, "exec"), namespace)


@pytest.mark.parametrize("page", [*filter(snippets, PAGES)], ids=lambda page: page.name)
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


MODULES = ["functional", "parametrizations", "lightning", "pytorch_lightning", "accelerate"]


def public_names():
    inner = [f"{module}.{name}" for module in MODULES for name in getattr(ddpnorm, module).__all__]
    return [name for name in ddpnorm.__all__ if name not in MODULES] + inner


def _check_docstrings(rank, folder):
    os.chdir(folder)
    page = (ROOT / "docs/api.md").read_text()
    for name in public_names():
        public = operator.attrgetter(name)(ddpnorm)
        text = inspect.cleandoc(public.__doc__)
        assert f"`{name}" in page and "Args:" in text, name
        if "*args" not in text:
            described = text.partition("Args:")[2].partition("Example:")[0]
            wanted = set(inspect.signature(public).parameters)
            assert wanted <= set(re.findall(r"\w+", described)), name
        names = {"torch": torch, "nn": torch.nn, "ddpnorm": ddpnorm}
        example = doctest.DocTestParser().get_doctest(text, names, name, None, None)
        failed, attempted = doctest.DocTestRunner().run(example)
        assert attempted and not failed, name


def test_every_public_name_has_its_arguments_an_example_and_a_place_in_the_api(tmp_path):
    run_ranks(1, _check_docstrings, tmp_path)


def run(*arguments):
    environment = {**os.environ, "DDPNORM_BACKEND": "native", "GLOO_SOCKET_IFNAME": "lo"}
    environment["PYTHONPATH"] = str(ROOT)
    command = [sys.executable, *map(str, arguments)]
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-4000:]
    return result.stdout


@pytest.mark.slow
def test_the_gan_learns_its_classes_on_two_ranks(tmp_path):
    output = run(*TORCHRUN, "examples/digits_gan.py", "--steps", 300, "--out", tmp_path)
    assert "backend: native" in output and "all 2 ranks agree" in output
    before, after = map(int, re.findall(r"asked for on (\d+)%", output))
    assert before < 25 and after > 60
    assert (tmp_path / "samples.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
@pytest.mark.parametrize("example", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.stem)
def test_check_finds_nothing_in_the_examples(example):
    output = run(*TORCHRUN, "-m", "ddpnorm", "check", "--steps", 20, example)
    assert output.count("ddpnorm check: no problems found in 20 optimizer steps") == 1
