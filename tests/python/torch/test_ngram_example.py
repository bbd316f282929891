"""examples/train_ngrams.py and predict_ngrams.py, on the prose of Python's own help."""

import gzip
import re
import shutil
import sys
from pathlib import Path
from pydoc_data.topics import topics

import ngram_text
import numpy as np
import pytest
import torch
import train_ngrams
from torch import nn

import kvlane

EXAMPLES = Path(train_ngrams.__file__).parent
TRAIN, PREDICT = EXAMPLES / "train_ngrams.py", EXAMPLES / "predict_ngrams.py"
STEPS = 12
PROSE = "".join(topics.values()).encode("ascii", "ignore")[:99_999] + b"\n"
HELD_OUT = len(PROSE) // train_ngrams.HELD_OUT_SHARE


@pytest.fixture(autouse=True)
def prose(tmp_path):
    (tmp_path / "prose.txt").write_bytes(PROSE)


@pytest.fixture
def export(start, tmp_path):
    def run(checkpoint):
        path = tmp_path / f"{checkpoint}.safetensors"
        start("kvlane", "export", checkpoint, path, folder=tmp_path).output()
        return path

    return run


def scores(output):
    """The model's and the baseline's."""
    return [float(each) for each in re.findall(r"\d+\.\d{4}", output)]


def train_without_kvlane():
    """Gives each table's ids and rows, and the held-out score."""
    text, held_out = ngram_text.Text(PROSE[:-HELD_OUT]), ngram_text.Text(PROSE[-HELD_OUT:])
    batches = [
        train_ngrams.Batch(text, train_ngrams.positions_of(starts))
        for starts in train_ngrams.schedule(text)
    ]
    last = train_ngrams.Batch(held_out, np.arange(HELD_OUT))
    torch.manual_seed(0)
    head = nn.Linear(sum(train_ngrams.WIDTHS.values()), 256)
    optimizer = torch.optim.Adagrad(head.parameters(), lr=train_ngrams.HEAD_RATE)
    known, bags, sums = {}, {}, {}
    for name, width in train_ngrams.WIDTHS.items():
        known[name] = torch.cat([batch.ids[name] for batch in (*batches, last)]).unique()
        zeros = torch.zeros(len(known[name]), width)
        bags[name] = nn.EmbeddingBag.from_pretrained(zeros, freeze=False, mode="sum")
        sums[name] = torch.full((len(zeros), 1), train_ngrams.ROW_ACCUMULATOR)

    def model(ids):
        pooled = [bag(torch.searchsorted(known[name], ids[name])) for name, bag in bags.items()]
        return head(torch.cat(pooled, 1))

    for batch in batches:
        optimizer.zero_grad()
        batch.bits(model).backward()
        optimizer.step()
        for name, bag in bags.items():
            gradient, bag.weight.grad = bag.weight.grad, None
            sums[name] += gradient.square().mean(1, keepdim=True)
            bag.weight.data -= train_ngrams.ROW_RATE * gradient / sums[name].sqrt()
    tables = {name: (known[name], bag.weight.detach()) for name, bag in bags.items()}
    return tables, last.bits(model).item() / HELD_OUT


def test_two_workers_go_on_from_one_and_agree_with_pytorch(here, start, export, tmp_path):
    here(TRAIN, "prose.txt", "--checkpoint=run", "--steps=5")
    job = "kvlane", "run", "-n", 2, "-s", 1, sys.executable, TRAIN, "prose.txt", "--checkpoint=run"
    score, baseline = scores(start(*job, folder=tmp_path).output())
    tables, expected = train_without_kvlane()
    assert score == pytest.approx(expected, abs=2e-3)
    assert 1 < score < 5
    assert 1 < baseline < 5

    model = export("run")
    for name, (ids, rows) in tables.items():
        with kvlane.ExportedTable(model, name) as table:
            assert table.step == STEPS
            assert np.linalg.norm(table.pull(ids.numpy()) - rows.numpy()) < 0.01 * rows.norm()
    Path("held-out.txt").write_bytes(PROSE[-HELD_OUT:])
    Path("empty.txt").touch()
    output = here(PREDICT, model, "held-out.txt", "empty.txt")
    assert scores(output) == pytest.approx([score], abs=2e-4)
    assert "empty.txt: empty" in output


def test_a_resumed_run_ends_with_the_same_bits(here, export):
    whole = here(TRAIN, "prose.txt", "--checkpoint=whole", "--steps=4")
    here(TRAIN, "prose.txt", "--checkpoint=parts", "--steps=3", "--save-every=1")
    assert here(TRAIN, "prose.txt", "--checkpoint=parts", "--steps=4") == whole
    assert export("parts").read_bytes() == export("whole").read_bytes()

    shutil.copy("prose.txt", "more.txt")
    with pytest.raises(SystemExit, match="parts was trained on another text"):
        here(TRAIN, "prose.txt", "more.txt", "--checkpoint=parts")
    with pytest.raises(SystemExit, match="parts has 4 steps, which is more than --steps"):
        here(TRAIN, "prose.txt", "--checkpoint=parts", "--steps=3")


def test_the_baseline_follows_its_formula():
    """Each byte was seen 16 times, and always after the same ones."""
    text, steps = ngram_text.Text(b"abcd" * 32), np.array([[64]])
    unigram = (16 + 4 / 256) / (64 + 4)  # Nothing was seen after a line feed.
    bigram = (16 + unigram) / 17
    trigram = (16 + bigram) / 17
    expected = -np.log2([unigram, bigram, trigram]).mean()
    assert train_ngrams.baseline(text, steps, ngram_text.Text(b"abc")) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("data", "encoding"),
    [
        ("cafe\u0301\nau lait".encode(), "utf-8"),
        ("café\r\nau lait\r\n".encode("utf-8-sig"), "utf-8"),
        ("café\rau lait\r".encode("cp1252"), "cp1252"),
        (gzip.compress("café\r\nau lait\r\n".encode("utf-16")), "utf-16"),
    ],
    ids=["decomposed-unended", "bom-crlf", "cp1252-cr", "gzip-utf-16"],
)
def test_a_text_reads_alike_however_it_was_saved(tmp_path, data, encoding):
    text, empty = tmp_path / "text", tmp_path / "empty"
    text.write_bytes(data)
    empty.touch()
    assert ngram_text.read([text, empty, text], encoding) == "café\nau lait\n".encode() * 2


@pytest.mark.parametrize(
    ("data", "flags", "message"),
    [
        (b"", [], "the files have 0 bytes to train on"),
        (b"a\nb\ncaf\xe9\n", [], "bad: line 3 isn't utf-8; name its encoding"),
        ("text".encode("utf-16-le"), [], "bad: it has NUL characters"),
        (gzip.compress(b"text")[:-3], [], "bad: damaged gzip"),
        (b"text", ["--encoding=klingon"], "--encoding klingon: no such"),
        (b"text", ["missing"], "No such file or directory: 'missing'"),
    ],
    ids=["empty", "cp1252", "utf-16", "truncated", "encoding", "missing"],
)
def test_a_bad_text(here, data, flags, message):
    Path("bad").write_bytes(data)
    with pytest.raises(SystemExit, match=f"^train_ngrams.py: .*{message}"):
        here(TRAIN, "bad", *flags)
