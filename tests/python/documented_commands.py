"""Runs the commands that the README and the examples show, on free ports."""

import contextlib
import re
import shlex
import subprocess
import sys
from pathlib import Path

from serving import ROOT, Server, run_cli

DEFAULT_ADDRESS = "127.0.0.1:8001"


def code_blocks(markdown: str) -> list[tuple[str, str]]:
    """Each block's language and text."""
    return re.findall(r"^ *```(\w+)\n(.*?)^ *```", markdown, re.DOTALL | re.MULTILINE)


def run_documented(blocks: list[tuple[str, str]]) -> str:
    """Returns what they printed. A server runs until the end; a command that is unknown fails."""
    printed = []

    def run(*command: object) -> None:
        done = subprocess.run(list(map(str, command)), cwd=ROOT, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        printed.append(done.stdout)

    with contextlib.ExitStack() as servers:
        address = None
        for language, text in blocks:
            if language == "python":
                assert address and DEFAULT_ADDRESS in text
                run(sys.executable, "-c", text.replace(DEFAULT_ADDRESS, address))
                continue
            for line in text.splitlines():
                match shlex.split(line.removesuffix("&"), comments=True):
                    case ["scripts/run", "serve", *arguments]:
                        address = servers.enter_context(Server(*arguments)).address
                    case ["scripts/run", *arguments]:
                        printed.append(run_cli(*arguments or ["demo"]).stdout)
                    case ["build/fp8serve", *arguments]:
                        printed.append(run_cli(*arguments, "--server", address).stdout)
                    case ["hf", *arguments]:
                        run(Path(sys.executable).with_name("hf"), *arguments)
                    case ["python", *arguments]:
                        run(sys.executable, *arguments, "--server", address)
                    case ["scripts/test"] | ["pip", "install", *_]:
                        pass  # these have brought us here
                    case _:
                        raise AssertionError(f"no way to run: {line}")
    return "".join(printed)


def readme_blocks(needing_downloads: bool) -> list[tuple[str, str]]:
    blocks = code_blocks((ROOT / "README.md").read_text())
    return [block for block in blocks if ("hf download" in block[1]) == needing_downloads]
