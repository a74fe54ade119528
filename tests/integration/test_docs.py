import re

import pytest

from tests.helpers import FIXTURES, ROOT


def read_manual_examples():
    return "\n".join(re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "python.md").read_text(), re.DOTALL))


@pytest.mark.parametrize(
    "read_examples",
    [read_manual_examples, (FIXTURES / "format_1" / "manual_examples.txt").read_text],
    ids=["current", "format 1"],
)
def test_python_examples_execute(demo_run, tmp_path, monkeypatch, read_examples):
    (tmp_path / "runs").mkdir()
    (tmp_path / "runs" / "demo").symlink_to(demo_run)
    monkeypatch.chdir(tmp_path)
    names = {}
    exec(read_examples(), names)
    assert (names["state"].step == 3).all()


def test_ci_runs_readme_test_command():
    command = (ROOT / ".ci" / "run").read_text().splitlines()[-1]
    assert "pytest" in command and command in (ROOT / "README.md").read_text().splitlines()


def test_links_resolve_to_files_and_headings():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for target, fragment in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)", page.read_text()):
            file = page.parent / target if target else page
            assert file.exists(), (page, target)
            if fragment:
                headings = re.findall("^#+ (.*)", file.read_text().lower(), re.MULTILINE)
                assert fragment in [re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in headings], (
                    page,
                    fragment,
                )
