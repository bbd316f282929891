"""kvlane-bench itself, and how it finds its Python."""

import json
import os
import pathlib
import subprocess
import sys

import pytest

ONLY_LINKS = [f"--skip={part}" for part in ("sizes", "scaling", "kernels", "collectives")]


@pytest.fixture
def bare(tmp_path):
    """A folder whose python3 has only the standard library."""
    (tmp_path / "bare").mkdir()
    script = f'#!/bin/sh\nexec "{os.path.realpath(sys.executable)}" -S -E "$@"\n'
    (tmp_path / "bare" / "python3").write_text(script)
    (tmp_path / "bare" / "python3").chmod(0o755)
    return tmp_path / "bare"


def test_what_it_measures_is_drawn_and_matches_the_releases_rows(bench, released, bare):
    pathlib.Path("json.py").write_text("raise SystemExit('the working directory was searched')")
    flags = "--quick", "--transport=shm", "--skip=scaling", "--skip=kernels", "--label=one & all"
    result = bench("report", *flags, "--plot=plot.svg", PATH=f"{bare}:{os.environ['PATH']}")
    assert result.returncode == 0
    page = pathlib.Path("kvlane-report.html").read_text()
    for words in "one &amp; all", "allreduce: busbw", "READ down", "doctor&#39;s findings":
        assert words in page
    assert "pushpull: algbw" in pathlib.Path("plot.svg").read_text()

    for old, row in zip(released, ["push on shm, 1 MiB", "worker 1 and lane 0.0 on shm"]):
        result = bench("compare", "--threshold=1e6", old, "kvlane-report.json", PATH=bare)
        assert result.returncode == 0
        assert row in result.stdout.partition("Only in")[0]
        assert 'NEW: kvlane-report.json: "one & all", commit ' in result.stdout


def test_without_the_libraries_it_still_writes_the_json(bench, bare):
    for path in bare, "/nonexistent":
        result = bench("report", "--quick", "--transport=tcp", *ONLY_LINKS, PATH=path)
        assert result.returncode == 0
        assert "kvlane-bench report --from kvlane-report.json" in result.stderr
        assert json.loads(pathlib.Path("kvlane-report.json").read_text())["runs"][0]["links"]
        result = bench("report", "--from", "kvlane-report.json", PATH=path)
        assert result.returncode == 1 and "matplotlib" in result.stderr
        assert not pathlib.Path("kvlane-report.html").exists()
        os.remove("kvlane-report.json")


def test_compare_tells_bad_input_from_a_slower_run(bench, build, save, run, bare):
    save("old", run)
    run["sizes"][0]["median_us"] *= 3
    save("-new", run)
    assert bench("compare", "--", "old", "-new", PATH=bare).returncode == 1
    assert bench("compare", "--threshold", "3.5", "--", "old", "-new", PATH=bare).returncode == 0
    with open("/dev/full", "w") as full:
        assert (
            subprocess.run(
                [build / "bench/kvlane-bench", "compare", "old", "old"], stdout=full
            ).returncode
            == 2
        )
    for words, path, message in [
        (["old"], bare, "it needs two files"),
        (["old", "gone"], bare, "can't read gone: No such file"),
        (["--threshold=0.9", "old", "old"], bare, "a factor of 1 or more"),
        (["--threshold=10%", "old", "old"], bare, "a factor of 1 or more"),
        (["old", "old"], "/nonexistent", "no python3 in PATH"),
    ]:
        result = bench("compare", *words, PATH=path)
        assert result.returncode == 2 and message in result.stderr


def test_an_installation_that_was_moved_draws(bench, build, save, run, tmp_path):
    install = ["meson", "install", "-C", build, "--no-rebuild", "--destdir", tmp_path / "root"]
    subprocess.run(install, check=True, capture_output=True)
    program = next(tmp_path.glob("root/**/kvlane-bench"))
    save("run", run | {"sizes": [], "workers": []})
    assert bench("report", "--from", "run", program=program).returncode == 0
    assert "8 inputs of 32 KiB" in pathlib.Path("kvlane-report.html").read_text()
    assert not pathlib.Path("kvlane-report.json").exists()
