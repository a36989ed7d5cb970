"""Imports pretrained Hugging Face models as published, and compares them with PyTorch on a mesh of two workers.

    python benchmarks/pretrained.py [NAME ...]

It prints the largest difference in the outputs and in the gradients, as a share of the largest value.
"""

import sys
import time

import numpy as np
import torch
import transformers

import eagerly as eg

MODELS = {
    "sentence-transformers/all-MiniLM-L6-v2": transformers.AutoModel,
    "distilbert/distilgpt2": transformers.AutoModelForCausalLM,
    "HuggingFaceTB/SmolLM2-135M-Instruct": transformers.AutoModelForCausalLM,
    "microsoft/resnet-50": transformers.AutoModelForImageClassification,
    "google/vit-base-patch16-224": transformers.AutoModelForImageClassification,
}


def inputs_for(name, module, batch, words):
    if module.main_input_name == "pixel_values":
        return {"pixel_values": torch.randn(batch, 3, 224, 224)}
    ids = transformers.AutoTokenizer.from_pretrained(name)("The quick brown fox jumps over the lazy dog").input_ids
    mask = torch.ones(batch, words, dtype=torch.int64)
    mask[-1, -2:] = 0
    return {
        "input_ids": torch.tensor([np.roll(ids, row)[:words].tolist() for row in range(batch)]),
        "attention_mask": mask,
    }


def difference(ours, theirs):
    pairs = [(np.asarray(got), want.numpy(force=True)) for got, want in zip(ours, theirs, strict=True)]
    return max(np.abs(got - want).max() for got, want in pairs) / max(np.abs(want).max() for _, want in pairs)


def compare(name, mesh):
    module = MODELS.get(name, transformers.AutoModel).from_pretrained(name, dtype=torch.float32)
    module.config.use_cache = False
    example, inputs = inputs_for(name, module, 3, 5), inputs_for(name, module, 2, 8)
    free = torch.export.Dim.DYNAMIC
    sizes = {key: {0: free, 1: free} if x.ndim == 2 else {0: free} for key, x in example.items()}
    start = time.perf_counter()
    model = eg.from_torch(module, (), example, sizes, device=mesh)
    took = time.perf_counter() - start
    expected = module(**inputs)[0]
    weights = torch.randn_like(expected)
    (expected * weights).sum().backward()
    with eg.GradientTape() as tape:
        found = model(**{key: mesh.shard(x.numpy()) for key, x in inputs.items()})[0]
        loss = eg.sum(found * weights.numpy())
    theirs = {key: each.grad for key, each in module.named_parameters() if each.grad is not None}
    ours = tape.gradient(loss, [model.variables[key] for key in theirs])
    outputs, gradients = difference([found], [expected]), difference(ours, theirs.values())
    print(f"{name}: imported in {took:.1f} s, outputs {outputs:.0e}, gradients {gradients:.0e}", flush=True)


if __name__ == "__main__":
    torch.manual_seed(0)
    with eg.LocalCluster(2) as cluster, eg.connect(cluster) as ctx:
        for name in sys.argv[1:] or MODELS:
            compare(name, eg.Mesh(ctx.tasks("worker")))
