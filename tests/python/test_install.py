"""What a user gets from pip, outside the checkout. It installs the last commit."""

import os
import pathlib
import re
import shutil
import subprocess
import sys

import pytest

ROOT = pathlib.Path(__file__).parents[2]


def run(*command, cwd, **variables):
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    result = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    print(result.stdout, result.stderr)
    return result


@pytest.fixture(scope="module")
def venv(tmp_path_factory):
    if not (ROOT / ".git").exists():
        pytest.skip("the source is not a git checkout")
    venv = tmp_path_factory.mktemp("venv")
    assert run(sys.executable, "-m", "venv", venv, cwd=venv).returncode == 0
    install = [venv / "bin" / "pip", "install", "--no-compile", f"git+{ROOT.as_uri()}"]
    assert run(*install, cwd=venv).returncode == 0
    return venv


def test_the_manuals_example_runs_under_the_installed_command(venv, tmp_path):
    manual = (ROOT / "docs" / "python.md").read_text()
    script = re.search(r"```python\n(.*?)```", manual, re.S)[1]
    command, *expected = re.search(r"```console\n\$ (.*?)```", manual, re.S)[1].splitlines()
    (tmp_path / "train.py").write_text(script)
    result = run(*command.split(), cwd=tmp_path, PATH=venv / "bin")
    assert (result.returncode, sorted(result.stdout.splitlines())) == (0, expected)


def test_the_wheel_has_the_package_and_the_commands_only(venv):
    (record,) = venv.glob("lib/*/site-packages/kvlane-*.dist-info/RECORD")
    installed = {line.split(",")[0] for line in record.read_text().splitlines()}
    packages = "kvlane", "kvlane_report"
    tracked = run("git", "ls-tree", "-r", "--name-only", "HEAD", *packages, cwd=ROOT / "python")
    sources = set(tracked.stdout.splitlines())
    assert {"kvlane/py.typed", "kvlane/_core.pyi"} <= sources <= installed

    built = sorted(name for name in installed - sources if ".dist-info/" not in name)
    command, bench, extension = built
    assert command.endswith("/bin/kvlane") and bench.endswith("/bin/kvlane-bench")
    assert (venv / "bin" / "kvlane").read_bytes().startswith(b"\x7fELF")
    symbols = run("nm", "--dynamic", "--defined-only", "-j", extension, cwd=record.parents[1])
    assert symbols.stdout.split() == ["PyInit__core"]


def test_the_benchmark_finds_the_python_that_it_came_with(venv, tmp_path):
    saved = ROOT / "tests" / "python" / "report" / "round.json"
    result = run(venv / "bin" / "kvlane-bench", "compare", saved, saved, cwd=tmp_path, PATH="")
    assert result.returncode == 0 and "figures compared" in result.stdout
    (metadata,) = venv.glob("lib/*/site-packages/kvlane-*.dist-info/METADATA")
    assert re.search('Requires-Dist: matplotlib.*extra == "report"', metadata.read_text())


def test_an_import_names_a_missing_system_library(venv, tmp_path):
    (package,) = venv.glob("lib/*/site-packages/kvlane")
    (extension,) = shutil.copytree(package, tmp_path / "kvlane").glob("_core.*so")
    extension.write_bytes(extension.read_bytes().replace(b"libhwloc.so", b"libnone1.so"))
    result = run(venv / "bin" / "python", "-c", "import kvlane", cwd=tmp_path)
    assert re.search(r"ImportError: kvlane needs .*libnone1.* install .*libhwloc15", result.stderr)


def test_a_build_names_the_missing_system_libraries(tmp_path):
    hidden = {"PKG_CONFIG_LIBDIR": tmp_path, "PKG_CONFIG_PATH": "", "CMAKE": "false"}
    result = run("meson", "setup", tmp_path, ROOT, "-Dpython=true", cwd=tmp_path, **hidden)
    assert result.returncode != 0
    assert re.search("apt-get install .*libhwloc-dev .*libibverbs-dev", result.stdout)
