"""kvlane under the frameworks, beside their own ways, by the scripts in ../training."""

from __future__ import annotations

import statistics
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from children import Failed, Unavailable, json_lines, run
from comparison import Figures, Setup, Work

SCRIPTS = Path(__file__).resolve().parents[1] / "training"
TIME_LIMIT = 600
MODULES = {"fbgemm": "fbgemm_gpu"}
# Each of MXNet's turns is three new jobs.
MAX_MXNET_TURNS = 2
MXNET_STEPS = {"lenet": 30, "mlp": 4}
TORCH_STEPS = {"lenet": 5, "mlp": 1}
TORCH_TURNS_IN_A_PASS = 3
TORCH_METHODS = {"lenet": ["ddp", "servers"], "mlp": ["ddp", "fsdp", "servers"]}
# torch_step.py's methods: on Gloo, and with no communication.
ON_GLOO = {"ddp": "gloo", "servers": "gloo", "fsdp": "fsdp-gloo"}
SILENT = {"ddp": "ddp-silent", "fsdp": "fsdp-silent"}
# A difference of steps can't be told from nothing below this share of a step.
RESOLUTION = 0.01
# How far rounding may move a weight in the first few steps.
WEIGHT_TOLERANCE = 1e-4

# One run of a script serves several rows.
outcomes: dict[tuple[str, str], list[Any] | Failed] = {}


def find_python(framework: str, setup: Setup) -> Path:
    """The one given, or the one that tests/python/environment made in the build directory."""
    if setup.quick:
        raise Unavailable("--quick starts no framework")
    built = setup.environment(framework) / "bin" / "python"
    python = setup.pythons[framework] or (built if built.exists() else Path(sys.executable))
    python = python.absolute()  # a Path drops the "./" that would keep it from being sought
    probe = "import importlib.util as u, sys; sys.exit(not all(map(u.find_spec, sys.argv[1:])))"
    try:
        run([python, "-c", probe, MODULES.get(framework, framework), "kvlane"])
    except Failed:
        raise Unavailable(
            f"{python} lacks {framework} or kvlane; name another with --{framework}-python"
        ) from None
    return python


def lines_of(framework: str, job: str, arguments: list[object], setup: Setup) -> list[Any]:
    if (framework, job) not in outcomes:
        command = [find_python(framework, setup), *arguments]
        try:
            output = run(command, {"GLOO_SOCKET_IFNAME": "lo"}, TIME_LIMIT)
            outcomes[framework, job] = json_lines(output)
        except Failed as failure:
            outcomes[framework, job] = failure
    outcome = outcomes[framework, job]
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


def torch_lines(job: str, ranks: int, script: str, flags: list[object], setup: Setup) -> list[Any]:
    arguments: list[object] = ["-m", "torch.distributed.run", "--nproc-per-node", ranks]
    arguments += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    lines = lines_of("torch", job, [*arguments, SCRIPTS / script, *flags], setup)
    setup.versions["PyTorch"] = lines[0]["torch"]
    return lines


def beside_gloo_allreduce(work: Work, sizes: Sequence[int], setup: Setup) -> Figures:
    flags: list[object] = ["--turns", setup.passes, "--seconds", setup.seconds, *sizes]
    lines = torch_lines(f"{work.workers} ranks", work.workers, "torch_allreduce.py", flags, setup)
    backends = {line["backend"]: line for line in lines if line["size"] == work.size}
    ours, theirs = backends["kvlane"], backends["gloo"]
    details = {"rounds": ours["rounds"], "peer_rounds": theirs["rounds"]}
    return Figures(ours["turns_us"], theirs["turns_us"], "over TCP", details=details)


def steps_of(model: str, setup: Setup) -> dict[str, list[float]]:
    """Each method's time for a step in each turn."""
    methods = {name for each in TORCH_METHODS[model] for name in (each, ON_GLOO[each])}
    methods |= {*SILENT.values()} if model == "mlp" else set()
    flags: list[object] = ["--network", model, *(f"--method={each}" for each in sorted(methods))]
    flags += ["--turns", setup.passes * TORCH_TURNS_IN_A_PASS, "--steps", TORCH_STEPS[model]]
    lines = torch_lines(model, 2, "torch_step.py", flags, setup)
    for line in lines:
        distance = line["weights_from_gloo"]
        if distance is not None and not distance <= WEIGHT_TOLERANCE:
            raise Failed(f"a weight under {line['method']} is {distance} from DDP's on Gloo")
    return {line["method"]: microseconds(line) for line in lines}


def by_pass(turns: Sequence[float]) -> list[float]:
    starts = range(0, len(turns), TORCH_TURNS_IN_A_PASS)
    return [statistics.median(turns[start : start + TORCH_TURNS_IN_A_PASS]) for start in starts]


def gloo_settings(method: str) -> str:
    return f"{'' if method == 'fsdp' else 'gradient_as_bucket_view and fused SGD, '}over TCP"


def beside_gloo(model: str, method: str, setup: Setup) -> Figures:
    steps = steps_of(model, setup)
    return Figures(by_pass(steps[method]), by_pass(steps[ON_GLOO[method]]), gloo_settings(method))


def added_beside_gloo(model: str, method: str, setup: Setup) -> Figures:
    """Each step's time beyond that of the same turn's step whose collectives do nothing."""
    steps = steps_of(model, setup)
    silent = steps[SILENT[method]]
    base = statistics.median(silent)

    def added(name: str) -> list[float]:
        differences = [step - bare for step, bare in zip(steps[name], silent)]
        return [max(each, RESOLUTION * base) for each in by_pass(differences)]

    settings = f"{gloo_settings(method)}; a step with no communication takes {base / 1000:.0f} ms"
    return Figures(added(method), added(ON_GLOO[method]), settings)


def beside_fbgemm(ids: str, width: int, setup: Setup) -> Figures:
    """The script fails if the two sides' rows differ."""
    arguments: list[object] = [SCRIPTS / "torch_bags.py", "--ids", ids, "--width", width]
    lines = lines_of("fbgemm", f"{ids} {width}", [*arguments, "--turns", setup.passes], setup)
    sides = {line["side"]: line for line in lines}
    ours, theirs = sides["kvlane"], sides["fbgemm"]
    setup.versions["FBGEMM"] = theirs["fbgemm"]
    settings = f"{theirs['settings']}; kvlane has {ours['settings']}"
    details = {"distance": ours["distance"]}
    return Figures(ours["turns_us"], theirs["turns_us"], settings, details=details)
