"""Trains on two workers under a trainer. Usage: trainers.py TRAINER RUN...

A RUN is "plain", with nn.Embedding and torch.optim; "whole", with kvlane, which leaves checkpoints;
or "resumed", from one of those. Each opens a job of its own, and rank 0 writes RUN.pt.
"""

import sys

import torch
import torch.distributed as dist
from torch import nn

import kvlane
import kvlane.torch

IDS, WIDTH, STEPS, CHECKPOINT = 6, 8, 8, 4
ADAM = {"lr": 0.05, "eps": 1e-3, "weight_decay": 0.1}


def samples():
    """Each has every id, as only the rows that are looked up decay on the servers."""
    generator = torch.Generator().manual_seed(0)
    return [
        {"ids": torch.randperm(IDS, generator=generator), "labels": torch.tensor(place % 2)}
        for place in range(32)
    ]


def embedding(node, run):
    rows = kvlane.torch.Embedding("tokens", WIDTH, node=node)
    if run == "plain":
        return nn.Embedding.from_pretrained(rows(torch.arange(IDS)).detach(), freeze=False)
    return rows


def adamw(parameters, node, run):
    if run == "plain":
        return torch.optim.AdamW(parameters, **ADAM)
    return kvlane.torch.AdamW(parameters, node=node, **ADAM)


def report(run, model, steps):
    learned = [each.detach() for name, each in model.named_parameters() if "tokens" not in name]
    rows = model.tokens(torch.arange(IDS)).detach()
    if dist.get_rank() == 0:
        torch.save({"rows": rows, "weights": learned, "steps": steps}, f"{run}.pt")


def hugging_face(run):
    import transformers

    class Classifier(transformers.BertPreTrainedModel):
        def __init__(self, config, tokens):
            super().__init__(config)
            self.bert = transformers.BertModel(config)
            self.bert.embeddings.word_embeddings.requires_grad_(False)
            self.out = nn.Linear(WIDTH, 2)
            self.post_init()
            self.tokens = tokens

        def forward(self, ids, labels):
            scores = self.out(self.bert(inputs_embeds=self.tokens(ids)).pooler_output)
            return {"loss": nn.functional.cross_entropy(scores, labels)}

    arguments = transformers.TrainingArguments(
        run,
        use_cpu=True,
        ddp_backend="gloo",
        max_steps=STEPS,
        save_steps=CHECKPOINT,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        max_grad_norm=0.01,
        disable_tqdm=True,
        report_to="none",
    )
    config = transformers.BertConfig(
        vocab_size=2,
        hidden_size=WIDTH,
        num_hidden_layers=1,
        num_attention_heads=1,
        intermediate_size=WIDTH,
        max_position_embeddings=IDS,
        hidden_dropout_prob=0.0,
        attention_probs_dropout_prob=0.0,
        initializer_range=0.5,
    )
    with kvlane.Node() as node:
        tokens = embedding(node, run)
        torch.manual_seed(run == "resumed")
        model = Classifier(config, tokens)
        optimizer = adamw(model.parameters(), node, run)
        steps = []
        optimizer.register_step_post_hook(lambda *_: steps.append(None))
        trainer = transformers.Trainer(
            model, arguments, train_dataset=samples(), optimizers=(optimizer, None)
        )
        trainer.train(f"whole/checkpoint-{CHECKPOINT}" if run == "resumed" else None)
        report(run, model, len(steps))


def lightning(run):
    import lightning

    class Classifier(lightning.LightningModule):
        def setup(self, stage):
            self.node = kvlane.Node()
            self.tokens = embedding(self.node, run)
            torch.manual_seed(run == "resumed")
            self.out = nn.Sequential(nn.Flatten(), nn.Linear(IDS * WIDTH, 2), nn.BatchNorm1d(2))
            self.batches = 0

        def training_step(self, batch):
            self.batches += 1
            return nn.functional.cross_entropy(self.out(self.tokens(batch["ids"])), batch["labels"])

        def configure_optimizers(self):
            optimizer = adamw(self.parameters(), self.node, run)
            scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
            return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=2,
        strategy="ddp",
        max_epochs=STEPS // 2,
        accumulate_grad_batches=2,
        gradient_clip_val=0.01,
        callbacks=lightning.pytorch.callbacks.ModelCheckpoint(run, "{step}", save_top_k=-1),
        logger=False,
        enable_progress_bar=False,
    )
    model = Classifier()
    checkpoint = f"whole/step={CHECKPOINT}.ckpt" if run == "resumed" else None
    trainer.fit(model, torch.utils.data.DataLoader(samples(), 4), ckpt_path=checkpoint)
    report(run, model, model.batches // 2)
    model.node.close()


if __name__ == "__main__":
    for each in sys.argv[2:]:
        {"hugging_face": hugging_face, "lightning": lightning}[sys.argv[1]](each)
        dist.barrier()
    dist.destroy_process_group()
