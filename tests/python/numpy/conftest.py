"""Jobs of real processes, whose program is a function written inside the test."""

import inspect
import os
import subprocess
import sys
import textwrap

import pytest

import kvlane

LIMIT = 300  # seconds; only a hang gets near it


class Jobs:
    def __init__(self, folder):
        self.folder = folder
        self.children = []
        self.nodes = []

    def command(self, function, *arguments):
        """The function sees its module's globals, but not the variables of the test."""
        script = self.folder / f"{function.__name__}.py"
        script.write_text(
            f"import runpy\nglobals().update(runpy.run_path({inspect.getfile(function)!r}))\n"
            f"{textwrap.dedent(inspect.getsource(function))}"
            f"{function.__name__}(*{arguments!r})\n"
        )
        return [sys.executable, str(script)]

    def run(self, function, *arguments, workers=2, servers=1, transport="shm", flags=()):
        """Runs a whole job under `kvlane run`, which must succeed."""
        launcher = ["kvlane", "run", "-n", str(workers), "-s", str(servers), *flags]
        command = [*launcher, "--transport", transport, *self.command(function, *arguments)]
        subprocess.run(command, cwd=self.folder, timeout=LIMIT, check=True)

    def settings(self, rank):
        return {"rendezvous": self.folder / "job", "workers": 2, "rank": rank}

    def start(self, function, *arguments, rank=1):
        """Starts one of two workers with no launcher, which would end it when the other fails."""
        settings = {f"KVLANE_{name.upper()}": str(to) for name, to in self.settings(rank).items()}
        child = subprocess.Popen(
            self.command(function, *arguments),
            cwd=self.folder,
            env=os.environ | settings,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        self.children.append(child)
        return child

    def join(self, rank=0, **settings):
        """This process is the other worker."""
        node = kvlane.Node(**self.settings(rank), **settings)
        self.nodes.append(node)
        return node

    def finish(self, child):
        output = child.communicate(timeout=LIMIT)[0]
        print(output)
        return child.returncode, output

    def end(self):
        for node in self.nodes:
            if not node.closed:
                node.abort("the test is over")
                node.close()
        for child in self.children:
            if child.returncode is None:
                child.kill()
                self.finish(child)


@pytest.fixture
def jobs(tmp_path):
    jobs = Jobs(tmp_path)
    yield jobs
    jobs.end()


@pytest.fixture
def node():
    """A job of this process alone."""
    with kvlane.Node() as node:
        yield node


@pytest.fixture(params=["shm", "tcp"])
def transport(request):
    return request.param
