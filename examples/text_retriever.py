"""Fine-tunes all-MiniLM-L6-v2 to find Python functions from a description, and scores it before and after.

pip install transformers
python examples/text_retriever.py

The data is Python's own library. A query is the first line of a docstring, its document is the function without that
docstring, and its hard negative is the next function in the file. The corpus comes from files that training never sees.
"""

import ast
import random
import sysconfig
from collections import defaultdict
from functools import partial
from itertools import pairwise
from pathlib import Path

import lightning as L
import torch
from torch.utils.data import DataLoader
from transformers import AutoModel, AutoTokenizer

from lightning_ddpx import ContrastiveModule, CorpusRetrieval, InfoNCELoss

MODEL, TOKENS, TRIPLETS = "sentence-transformers/all-MiniLM-L6-v2", 48, 1024


class Retriever(ContrastiveModule):
    def __init__(self, model=MODEL, learning_rate=5e-5, micro_batch_size=32):
        # The default learning rate is for an encoder that starts from nothing.
        optimizer = partial(torch.optim.AdamW, lr=learning_rate)
        super().__init__(loss=InfoNCELoss(), optimizer=optimizer, micro_batch_size=micro_batch_size)
        self.save_hyperparameters()
        self.tokenizer = AutoTokenizer.from_pretrained(model)
        self.encoder = AutoModel.from_pretrained(model, add_pooling_layer=False).train()  # it comes in eval mode
        self.retrieval = CorpusRetrieval(ks=(1, 10))

    def embed(self, texts):
        tokens = self.tokenizer(texts, padding=True, truncation=True, max_length=TOKENS, return_tensors="pt")
        tokens = tokens.to(self.device)
        mask = tokens["attention_mask"][..., None]
        return (self.encoder(**tokens).last_hidden_state * mask).sum(1) / mask.sum(1)

    def encode(self, batch):
        return {column: self.embed(texts) for column, texts in batch.items()}

    def split_batch(self, batch, size):
        """Optional: one column at a time, so that memory holds `size` texts, and not `size` triplets."""
        return [{column: texts[i : i + size]} for column, texts in batch.items() for i in range(0, len(texts), size)]

    def validation_step(self, batch, batch_idx, dataloader_idx):
        texts, ids = batch
        if dataloader_idx == 0:
            self.retrieval.update(queries=self.embed(texts), relevant=ids)
        else:
            self.retrieval.update(documents=self.embed(texts), document_ids=ids)

    def on_validation_epoch_end(self):
        super().on_validation_epoch_end()
        self.log_dict(self.retrieval.compute(), sync_dist=True)
        self.retrieval.reset()


def functions_in(path):
    """Each documented function, as its description and its code."""
    found = []
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.FunctionDef) and len(node.body) > 1 and (docstring := ast.get_docstring(node)):
            node.body = node.body[1:]
            found.append((docstring.splitlines()[0], ast.unparse(node)))
    return found


def read_library():
    """Triplets, queries with the ids of their documents, and documents with their ids."""
    triplets, relevant, corpus = [], defaultdict(list), []
    for number, path in enumerate(sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))):
        functions = functions_in(path)
        if number % 3:
            for (query, code), (_, next_code) in pairwise(functions):
                triplets.append({"queries": query, "documents": code, "negatives": next_code})
        else:
            for query, code in functions:
                relevant[query].append(len(corpus))  # several functions can have one description
                corpus.append((code, len(corpus)))
    random.Random(0).shuffle(triplets)
    return triplets[:TRIPLETS], list(relevant.items()), corpus


def as_lists(samples):
    """The default collate function cannot take lists of different lengths."""
    return [list(column) for column in zip(*samples, strict=True)]


if __name__ == "__main__":
    L.seed_everything(0)
    triplets, queries, corpus = read_library()
    held_out = [DataLoader(part, batch_size=64, collate_fn=as_lists) for part in (queries, corpus)]
    trainer = L.Trainer(
        strategy="ddpx", accelerator="cpu", devices=2, max_epochs=1, logger=False, enable_checkpointing=False
    )
    model = Retriever()
    before, _ = trainer.validate(model, held_out, verbose=False)
    trainer.fit(model, DataLoader(triplets, batch_size=64, shuffle=True))
    after, _ = trainer.validate(model, held_out, verbose=False)
    if trainer.is_global_zero:
        print(f"{len(queries)} queries against {len(corpus)} functions, after {len(triplets)} triplets")
        for name in before:
            print(f"{name}: {before[name]:.4f} -> {after[name]:.4f}")
