"""The manual's examples run."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda p: p.name
)
def test_examples_run_and_print_what_the_page_shows(page, capsys):
    text, namespace = page.read_text(), {"__name__": "example"}
    for code in re.findall(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
        exec(compile(code, page.name, "exec"), namespace)
    printed = capsys.readouterr().out
    for excerpt in re.findall(r"^```text\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
        for line in excerpt.splitlines():
            assert line == "..." or line in printed
