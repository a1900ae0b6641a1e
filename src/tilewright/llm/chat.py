"""Runs a chat template, which is a program from a stranger's file.

Jinja's sandbox keeps it from Python, but not from looping for ever or filling memory. So this file runs
as a script, in a process with limits.
"""

import json
import subprocess
import sys
from contextlib import suppress
from datetime import datetime
from typing import Any, NoReturn

SECONDS = 10.0
_MEMORY = 1 << 29
_MAX_ADDED_CHARACTERS = 1 << 20


def render(template: str, **variables: object) -> str:
    """Raises ValueError, with the cause, if the template fails."""
    request = json.dumps([template, variables]).encode()
    try:
        done = subprocess.run(
            [sys.executable, "-P", __file__], input=request, capture_output=True, timeout=SECONDS
        )
    except subprocess.TimeoutExpired:
        raise ValueError(f"it ran for over {SECONDS:g} seconds") from None
    if done.returncode:
        raise ValueError(done.stderr.decode(errors="replace").strip() or f"status {done.returncode}")
    return done.stdout.decode()


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)


def _to_json(value: object, **options: Any) -> str:
    """Jinja's own filter escapes for HTML, which is not what models were trained on."""
    return json.dumps(value, **{"ensure_ascii": False, **options})


def _main() -> None:
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    with suppress(ImportError, ValueError, OSError):  # not every system has this limit
        import resource

        resource.setrlimit(resource.RLIMIT_AS, (_MEMORY, _MEMORY))
    request = sys.stdin.buffer.read()
    template, variables = json.loads(request)
    jinja = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    jinja.filters["tojson"] = _to_json
    jinja.globals.update(raise_exception=_refuse, strftime_now=lambda form: datetime.now().strftime(form))
    try:
        text = jinja.from_string(template).render(add_generation_prompt=True, **variables)
        if len(text) > len(request) + _MAX_ADDED_CHARACTERS:
            _refuse(f"it wrote {len(text):,} characters")
        sys.stdout.buffer.write(text.encode())
    except Exception as error:
        sys.exit(f"{type(error).__name__}: {str(error)!r:.200}")


if __name__ == "__main__":
    _main()
