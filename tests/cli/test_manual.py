"""The examples in the pages on the command and the runtime work."""

import re
import runpy
import shlex
import sys
from pathlib import Path

import pytest

from tilewright import cli

ROOT = Path(__file__).parents[2]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


def test_python(tmp_path, capsys):
    (tmp_path / "example.py").write_text("".join(blocks("runtime.md", "python")))
    runpy.run_path(str(tmp_path / "example.py"))
    assert "__global__" in capsys.readouterr().out


@pytest.mark.parametrize("line", "".join(blocks("command.md", "sh")).replace("\\\n", "").splitlines())
def test_shell(line, monkeypatch, capsys):
    monkeypatch.chdir(ROOT)
    monkeypatch.setattr(sys, "path", list(sys.path))
    with pytest.raises(SystemExit) as ended:
        cli.main(shlex.split(line)[1:])
    assert ended.value.code == 0 and "matmul" in capsys.readouterr().out
