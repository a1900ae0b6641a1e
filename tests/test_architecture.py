"""Who may import whom. The contracts are in pyproject.toml."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

import tilewright as tw

PACKAGE = Path(tw.__file__).parent
KERNELS = PACKAGE / "kernels"


def python(code):
    return subprocess.run([sys.executable, "-c", code], cwd=PACKAGE.parent, capture_output=True, text=True)


def test_importing_the_package_is_light():
    heavy = {"torch", "triton", "cuda", "typer", "rich"}
    done = python(f"import sys, tilewright, tilewright.kernels.matmul; print({heavy} & sys.modules.keys())")
    assert done.stdout.strip() == "set()", done.stderr


def test_importing_the_operators_leaves_dynamo_alone():
    done = python("import sys, tilewright.ops; print('torch._dynamo' in sys.modules)")
    assert done.stdout.strip() == "False", done.stderr


def test_import_contracts():
    pytest.importorskip("importlinter")
    done = python(
        "from importlinter.cli import lint_imports; exit(lint_imports('../pyproject.toml', no_cache=True))"
    )
    assert done.returncode == 0 and "0 broken" in done.stdout, done.stdout + done.stderr


@pytest.mark.parametrize(
    "path", sorted(KERNELS.rglob("*.py")), ids=lambda path: str(path.relative_to(KERNELS))
)
def test_library_kernels_use_only_public_names(path):
    nodes = list(ast.walk(ast.parse(path.read_text())))
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    imports = [node for node in nodes if isinstance(node, ast.ImportFrom) and node.module == "tilewright"]
    used = {node.attr for node in attributes if ast.unparse(node.value) in ("tw", "tilewright")}
    assert used | {name.name for node in imports for name in node.names} <= set(tw.__all__)
    assert not [node.attr for node in attributes if node.attr.startswith("_")]
