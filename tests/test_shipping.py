"""The documented commands, the wheel and the container's definition."""

import re
import shlex
import shutil
import tomllib
import zipfile

import pytest
from packaging.requirements import Requirement
from support import CLEAN, ROOT, run

import entrypoint
from trojanscan import cli

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")), ROOT / "population" / "README.md"]


def blocks(language):
    return [code for page in PAGES for code in re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)]


COMMANDS = [
    step.strip()
    for code in blocks("sh")
    for step in re.split(r"&&|\n", code)
    if step.strip().startswith(("trojanscan ", "python entrypoint.py"))
]


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "demo", tmp_path / "demo")
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.parametrize("command", COMMANDS)
def test_documented_commands(command, checkout):
    """Those on the demo models are run. The rest train for an hour, so only their flags are checked."""
    words = shlex.split(command.partition(" > ")[0], comments=True)
    if words[0] == "python":
        assert entrypoint.parse(words[2:]).mode == "infer"
        assert run(ROOT / "entrypoint.py", *words[2:], cwd=checkout).returncode == 0
        assert float((checkout / "result.txt").read_text()) < 0.5
    elif "demo/" in command:
        expected = {0} if "backdoored" not in command else {1, 3} if "weights" in command else {1}
        assert cli.main(words[1:]) in expected
        assert (checkout / "report.html").exists() == ("--report" in command)
    else:
        assert cli.build_parser().parse_args(words[1:]).command == words[1]


@pytest.mark.parametrize("code", blocks("python"), ids=lambda _: "")
def test_documented_python(code, checkout, capsys):
    exec(code, {})
    assert "backdoor-suspected" in capsys.readouterr().out


def test_links_between_pages_lead_somewhere():
    for page in PAGES:
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), (page.name, target)


def test_the_wheel_scans_outside_the_checkout_and_leaves_the_population_out(tmp_path):
    assert run("-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path, cwd=ROOT).returncode == 0
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert all(name.startswith("trojanscan") for name in wheel.namelist())
        wheel.extractall(tmp_path / "site")
    flags = ["scan", CLEAN, "--effort", "weights", "--report", tmp_path / "page.html"]
    result = run("-m", "trojanscan", *flags, cwd=tmp_path / "site")
    assert result.returncode == 3, result.stderr
    where = run(
        "-c", "from trojanscan.files import shipped; print(shipped('learned_parameters'))", cwd=tmp_path / "site"
    )
    assert where.stdout.startswith(str(tmp_path))


def test_the_container_gets_nists_paths_and_every_dependency_pinned():
    definition = (ROOT / "Singularity.def").read_text()
    files = dict(line.split() for line in definition.split("%files")[1].split("%")[0].strip().splitlines())
    assert all((ROOT / source).exists() and place == f"/{source}" for source, place in files.items())
    nists = {"metaparameters.json", "metaparameters_schema.json", "learned_parameters"}
    assert set(files) == nists | {"entrypoint.py", "detector.py", "trojanscan", "container"}
    assert definition.rstrip().endswith('/entrypoint.py "$@"')
    pins = dict(line.split("==") for line in (ROOT / "container" / "requirements.txt").read_text().splitlines()[1:])
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    for need in map(Requirement, project["dependencies"] + project["optional-dependencies"]["timm"]):
        assert pins[need.name] in need.specifier
