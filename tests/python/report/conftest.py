import json
import os
import pathlib
import subprocess
import sys

import pytest

HERE = pathlib.Path(__file__).parent
BUILD = pathlib.Path(sys.prefix).parents[1]

sys.path.insert(0, str(HERE.parents[2] / "python"))


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in os.environ:
        if name.startswith(("KVLANE_", "DMLC_")):
            monkeypatch.delenv(name)


@pytest.fixture
def run():
    """A run whose figures are made up, and round."""
    return json.loads((HERE / "round.json").read_text())["runs"][0]


@pytest.fixture
def released():
    """What release 0.1.0 wrote: a quick report with the peers, and a line of each benchmark."""
    return HERE / "report-0.1.0.json", HERE / "lines-0.1.0.json"


@pytest.fixture
def save():
    def save(name, *runs):
        document = {"format": "kvlane-report", "version": 1, "runs": runs}
        pathlib.Path(name).write_text(json.dumps(document))
        return name

    return save


@pytest.fixture
def call(capsys):
    """Runs a command in this process, which has matplotlib loaded already."""
    from kvlane_report.__main__ import main

    def call(*words):
        status = main(list(map(str, words)))
        return subprocess.CompletedProcess(words, status, *capsys.readouterr())

    return call


@pytest.fixture
def build():
    return BUILD


@pytest.fixture
def bench():
    def bench(*words, program=BUILD / "bench" / "kvlane-bench", **variables):
        command = [program, *map(str, words)]
        environment = os.environ | {name: str(value) for name, value in variables.items()}
        result = subprocess.run(command, env=environment, capture_output=True, text=True)
        print(result.stdout, result.stderr)
        return result

    return bench
