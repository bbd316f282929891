"""A training step beside the frameworks' own ways, by the scripts in ../training."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Any

from children import Failed, Unavailable, json_lines, run
from comparison import Figures, Setup

SCRIPTS = Path(__file__).resolve().parents[1] / "training"
TIME_LIMIT = 600
# Each of MXNet's turns is three new jobs.
MAX_MXNET_TURNS = 2
MXNET_STEPS = {"lenet": 30, "mlp": 4}
TORCH_STEPS = {"lenet": 15, "mlp": 2}
# How far rounding may move a weight in the first few steps.
WEIGHT_TOLERANCE = 1e-4

# One run of a script serves several rows.
outcomes: dict[tuple[str, str], list[Any] | Failed] = {}


def find_python(framework: str, setup: Setup) -> Path:
    """The one given, or the one that tests/python/environment made in the build directory."""
    if setup.quick:
        raise Unavailable("--quick trains nothing")
    built = setup.bench.parents[1] / "python-environments" / framework / "bin" / "python"
    python = setup.pythons[framework] or (built if built.exists() else Path(sys.executable))
    probe = "import importlib.util as u, sys; sys.exit(not all(map(u.find_spec, sys.argv[1:])))"
    try:
        run([python, "-c", probe, framework, "kvlane"])
    except Failed:
        raise Unavailable(
            f"{python} lacks {framework} or kvlane; name another with --{framework}-python"
        ) from None
    return python


def lines_of(framework: str, model: str, arguments: list[object], setup: Setup) -> list[Any]:
    if (framework, model) not in outcomes:
        command = [find_python(framework, setup), *arguments]
        try:
            output = run(command, {"GLOO_SOCKET_IFNAME": "lo"}, TIME_LIMIT)
            outcomes[framework, model] = json_lines(output)
        except Failed as failure:
            outcomes[framework, model] = failure
    outcome = outcomes[framework, model]
    if isinstance(outcome, Failed):
        raise outcome
    return outcome


def microseconds(line: Any) -> list[float]:
    return [1000 * turn for turn in line["turns_ms"]]


def beside_mxnet(model: str, link: str, setup: Setup) -> Figures:
    arguments: list[object] = [SCRIPTS / "mxnet_step.py", "--model", model]
    arguments += ["--turns", min(setup.passes, MAX_MXNET_TURNS), "--steps", MXNET_STEPS[model]]
    stores = {line["store"]: line for line in lines_of("mxnet", model, arguments, setup)}
    ours, theirs = stores[f"kvlane-{link}"], stores["ps-lite"]
    setup.versions["MXNet"] = theirs["mxnet"]
    return Figures(microseconds(ours), microseconds(theirs), "one server, over TCP")


def beside_gloo(model: str, method: str, setup: Setup) -> Figures:
    arguments: list[object] = ["-m", "torch.distributed.run", "--nproc-per-node", 2]
    arguments += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    arguments += [SCRIPTS / "torch_step.py", "--network", model]
    arguments += ["--turns", setup.passes, "--steps", TORCH_STEPS[model]]
    methods = {line["method"]: line for line in lines_of("torch", model, arguments, setup)}
    ours, theirs = methods[method], methods["gloo"]
    if not ours["weights_from_gloo"] <= WEIGHT_TOLERANCE:
        raise Failed(f"a weight is {ours['weights_from_gloo']} from what DDP on Gloo trained")
    setup.versions["PyTorch"] = theirs["torch"]
    settings = "gradient_as_bucket_view and fused SGD, over TCP"
    return Figures(microseconds(ours), microseconds(theirs), settings)
