"""The Python examples of each page run, in order, as one program, and its links resolve."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def extract_program(page):
    """Return the page with all but its Python blanked, which preserves the line numbers."""
    lines, is_python = [], False
    for line in page.read_text().splitlines():
        is_fence = line.startswith("```")
        lines.append(line if is_python and not is_fence else "")
        is_python = line == "```python" if is_fence else is_python
    return "\n".join(lines)


def list_pages_with_examples():
    for page in PAGES:
        if (program := extract_program(page)).strip():
            downloads = bool(re.search(r"hf_hub_download|from_pretrained|llm\.load", program))
            yield pytest.param(page, id=page.name, marks=[pytest.mark.slow] * downloads)


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), flags=re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", list(list_pages_with_examples()))
def test_examples_run(page, tmp_path):
    script = tmp_path / f"{page.stem}_page.py"
    script.write_text(extract_program(page))
    result = subprocess.run([sys.executable, script], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_links_and_anchors_exist():
    for page in [*PAGES, ROOT / "CHANGELOG.md"]:
        prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name} links to {path}"
            assert not anchor or anchor in list_anchors(target), f"{page.name} links to #{anchor}"


def test_api_reference_is_current():
    generator = runpy.run_path(str(ROOT / "scripts/generate_api_reference.py"))
    message = "Run python scripts/generate_api_reference.py"
    assert generator["PAGE"].read_text() == generator["generate_page"](), message
