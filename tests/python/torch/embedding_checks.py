"""The embedding, against nn.Embedding on all the workers' data."""

import copy

import torch
from checks import EXACT, STEPS, assert_same_weights, raises
from torch import nn
from torch.optim import lr_scheduler
from torch.testing import assert_close

import kvlane
import kvlane.torch


class Recommender(nn.Module):
    IDS = 20

    def __init__(self, embedding):
        super().__init__()
        torch.manual_seed(0)
        self.embedding = embedding
        self.out = nn.Linear(4, 1, dtype=torch.float64)

    def forward(self, step, rank):
        """Looks up twice, with repeated ids, and on one rank in some steps not at all."""
        if rank == 1 and step % 2:
            return self.out.bias.sum()
        generator = torch.Generator().manual_seed(100 * step + rank)
        users, items = torch.randint(self.IDS, (2, 3, 5), generator=generator)
        return self.out(self.embedding(users) * self.embedding(items.int())).tanh().mean()


def check_an_embedding_matches_pytorchs(node):
    for kind in "SGD", "Adagrad":
        embedding = kvlane.torch.Embedding(kind, 4, node=node, dtype=torch.float64)
        every_id = torch.arange(Recommender.IDS)
        first_rows = embedding(every_id).detach()
        model = Recommender(embedding)
        reference = Recommender(nn.Embedding.from_pretrained(first_rows.clone(), freeze=False))
        optimizers = (
            getattr(kvlane.torch, kind)(model.parameters(), lr=0.5, node=node),
            getattr(torch.optim, kind)(reference.parameters(), lr=0.5),
        )
        schedulers = [lr_scheduler.ExponentialLR(each, 0.8) for each in optimizers]
        for step in range(STEPS):
            model(step + 50, 0).backward()  # which both ways of clearing must discard
            (model if step < 3 else optimizers[0]).zero_grad()
            reference.zero_grad()
            for part in step, step + 10:
                model(part, node.rank).backward()
                for rank in range(node.num_workers):
                    (reference(part, rank) / node.num_workers).backward()
            for each in *optimizers, *schedulers:
                each.step()
        assert_close(embedding(every_id), reference.embedding.weight, **EXACT)
        assert_same_weights(model.out, reference.out, **EXACT)
        assert not torch.allclose(embedding(every_id), first_rows)
        optimizers[0].close()


def bags_of(step, rank):
    """Ids, offsets and weights, with empty bags, and on one rank in some steps no ids."""
    generator = torch.Generator().manual_seed(100 * step + rank)
    lengths = torch.randint(5, (6,), generator=generator) * (rank != 1 or step % 2)
    ids = torch.randint(Recommender.IDS, (int(lengths.sum()),), generator=generator)
    return ids, lengths.cumsum(0) - lengths, torch.randn(len(ids), generator=generator).double()


def check_bags_match_pytorchs_with_any_prefetch(node):
    """With a stale prefetch, the reference looks up in the rows as they were a step before."""
    every_id = torch.arange(Recommender.IDS)

    def loss(model, step, rank):
        ids, offsets, weights = bags_of(step, rank)
        return (model[0](ids, offsets, weights) * model[1](ids, offsets)).tanh().sum()

    for stale in None, False, True:
        model, reference = nn.ModuleList(), nn.ModuleList()
        for mode in "sum", "mean":
            options = {"mode": mode, "padding_idx": 3}
            bag = kvlane.torch.EmbeddingBag(
                f"{mode} {stale}", 4, node=node, dtype=torch.float64, **options
            )
            rows = torch.from_numpy(bag.table.pull(every_id))
            model.append(bag)
            reference.append(nn.EmbeddingBag.from_pretrained(rows, freeze=False, **options))
        ours = kvlane.torch.Adagrad(model.parameters(), lr=0.5, node=node)
        theirs = torch.optim.Adagrad(reference.parameters(), lr=0.5)
        seen = copy.deepcopy(reference)
        for step in range(STEPS):
            if stale is not None:
                coming = bags_of(step + 1, node.rank)[0]
                kvlane.torch.prefetch(dict.fromkeys(model, coming), stale=stale)
            ours.zero_grad()
            loss(model, step, node.rank).backward()
            ours.step()

            (
                sum(loss(seen, step, r) for r in range(node.num_workers)) / node.num_workers
            ).backward()
            for parameter, other in zip(reference.parameters(), seen.parameters()):
                parameter.grad = other.grad
            before = copy.deepcopy(reference)
            theirs.step()
            seen = before if stale else copy.deepcopy(reference)
            seen.zero_grad()
        for bag, other in zip(model, reference):
            assert_close(torch.from_numpy(bag.table.pull(every_id)), other.weight, **EXACT)
        ours.close()


def check_rows_expire_and_are_admitted(node):
    """The reference hides gradients until a row's second step, and resets rows that are old."""
    every_id = torch.arange(Recommender.IDS)
    bag = kvlane.torch.EmbeddingBag(
        "lives", 4, node=node, dtype=torch.float64, expire_after=2, admit_after=2
    )
    first_rows = torch.from_numpy(bag.table.pull(every_id))
    reference = nn.EmbeddingBag.from_pretrained(first_rows.clone(), freeze=False)
    ours = kvlane.torch.Adagrad(bag.parameters(), lr=0.5, node=node)
    theirs = torch.optim.Adagrad(reference.parameters(), lr=0.5)
    pushes, ages, expired = torch.zeros_like(every_id), torch.zeros_like(every_id), 0
    for step in range(4 * STEPS):
        batches = [bags_of(step, rank)[0][:3].view(1, -1) for rank in range(node.num_workers)]
        ours.zero_grad()
        bag(batches[node.rank]).tanh().sum().backward()
        ours.step()

        theirs.zero_grad()
        (sum(reference(each).tanh().sum() for each in batches if each.numel())).backward()
        named = torch.isin(every_id, torch.cat(batches, 1))
        pushes, ages = pushes + named, (ages + 1) * ~named
        reference.weight.grad *= (pushes >= 2).unsqueeze(1) / torch.tensor(
            node.num_workers
        ).double()
        theirs.step()
        old = ages >= 2
        expired += int((pushes[old] >= 2).sum())
        pushes[old], theirs.state[reference.weight]["sum"][old] = 0, 0
        reference.weight.data[old] = first_rows[old]
        assert_close(torch.from_numpy(bag.table.pull(every_id)), reference.weight, **EXACT)
        assert bag.state_dict()["ids"].tolist() == every_id[pushes >= 2].tolist()
    assert expired
    ours.close()


def check_an_async_embedding_of_any_ids(node):
    ids = torch.tensor([-1, 2**63 - 1, -1])
    for dtype in torch.float32, torch.bfloat16:
        embedding = kvlane.torch.Embedding(
            f"wide {dtype}", 2, node=node, mode="async", dtype=dtype, init_range=0
        )
        optimizer = kvlane.torch.SGD(embedding.parameters(), lr=1, node=node)
        assert embedding(torch.empty(0, 3, dtype=torch.int64)).shape == (0, 3, 2)
        for _ in range(node.rank):
            optimizer.zero_grad()
            embedding(ids).sum().backward()
            optimizer.step()
        node.barrier()
        steps = sum(range(node.num_workers))
        assert embedding(ids)[:, 0].tolist() == [-2 * steps, -steps, -2 * steps]
        optimizer.close()


def check_a_state_dict_from_one_worker_and_onto_all(node):
    """The second embedding has another seed, and a row that the first lacks."""
    first, second = (kvlane.torch.Embedding(name, 2, node=node) for name in ("source", "target"))
    optimizer = kvlane.torch.Adagrad([first.anchor, second.anchor], lr=1, node=node)
    (first(torch.tensor([node.rank])) + second(torch.tensor([7]))).sum().backward()
    optimizer.step()
    if node.rank == 1:
        assert first.state_dict()["ids"].tolist() == list(range(node.num_workers))
    second.load_state_dict(first.state_dict())
    ids = torch.arange(9)
    assert_close(second(ids), first(ids), rtol=0, atol=0)

    optimizer.zero_grad()
    before = first(torch.tensor([7])).detach()
    second(torch.tensor([7])).sum().backward()
    optimizer.step()
    assert_close(second(torch.tensor([7])), before - 0.5**0.5)  # Adagrad's sum has survived.
    optimizer.close()


def check_an_embeddings_refusals(node):
    embedding = kvlane.torch.Embedding("unclaimed", 2, node=node)
    with raises(kvlane.UsageError, "would never learn"):
        embedding(torch.tensor([1])).sum().backward()
    with raises(kvlane.UsageError, "must be int32 or int64"):
        embedding(torch.tensor([1.0]))
    with raises(kvlane.UsageError, "on the device meta"):
        embedding(torch.tensor([1], device="meta"))
    assert not embedding.requires_grad_(False)(torch.tensor([1])).requires_grad
    optimizer = kvlane.torch.SGD(embedding.parameters(), node=node)
    newer = kvlane.torch.SGD(embedding.parameters(), node=node)
    with raises(kvlane.UsageError, '"unclaimed" has gone to a newer one'):
        optimizer.step()
    newer.close()
    optimizer.close()
