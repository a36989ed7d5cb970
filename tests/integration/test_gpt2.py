import json
import os
import runpy
import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import save_file

import eagerly as eg
from support import ROOT

SCRIPT = str(ROOT / "examples" / "gpt2.py")
EXAMPLE = runpy.run_path(SCRIPT)
NumpyGPT2 = runpy.run_path(str(ROOT / "benchmarks" / "gpt2.py"))["NumpyGPT2"]

WIDTH = 16
CONFIG = {
    "model_type": "gpt2", "activation_function": "gelu_new", "layer_norm_epsilon": 1e-5, "eos_token_id": None,
    "vocab_size": 256, "n_positions": 200, "n_embd": WIDTH, "n_head": 2, "n_layer": 3,
}  # fmt: skip
LAYER = {
    "ln_1": (WIDTH,), "attn.c_attn": (WIDTH, 3 * WIDTH), "attn.c_proj": (WIDTH, WIDTH),
    "ln_2": (WIDTH,), "mlp.c_fc": (WIDTH, 4 * WIDTH), "mlp.c_proj": (4 * WIDTH, WIDTH),
}  # fmt: skip
# The characters by which a byte-level tokenizer names the bytes from 0 to 255.
UNPRINTABLE = [*range(33), *range(127, 161), 173]
BYTE_NAMES = [chr(256 + UNPRINTABLE.index(byte) if byte in UNPRINTABLE else byte) for byte in range(256)]
BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
TOKENIZER = {
    "version": "1.0", "added_tokens": [], "pre_tokenizer": BYTE_LEVEL, "decoder": BYTE_LEVEL,
    "model": {"type": "BPE", "vocab": {name: byte for byte, name in enumerate(BYTE_NAMES)}, "merges": []},
}  # fmt: skip


def write_model(folder, prefix="transformer.", **changes):
    """A model with random weights, whose tokens are bytes. Returns the same model in NumPy."""
    parts = {"ln_f": (WIDTH,)} | {f"h.{index}.{part}": shape for index in range(3) for part, shape in LAYER.items()}
    shapes = {"wte.weight": (256, WIDTH), "wpe.weight": (200, WIDTH)}
    for name, shape in parts.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[-1:]}
    random = np.random.default_rng(0)
    weights = {
        prefix + name: random.standard_normal(shape, np.float32) * (0.1 if name.endswith("bias") else 0.7)
        for name, shape in shapes.items()
    }
    save_file(weights, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(CONFIG | changes))
    (folder / "tokenizer.json").write_text(json.dumps(TOKENIZER))
    return NumpyGPT2(CONFIG | changes, weights)


def without_a_cache(reference, prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(int(reference.logits(tokens).argmax()))
    return tokens[len(prompt) :]


@pytest.mark.parametrize(("workers", "prefix"), [(1, ""), (2, "transformer."), (3, "transformer.")])
def test_greedy_tokens_equal_numpys_for_one_prompt_after_another(ctx, tmp_path, workers, prefix):
    reference = write_model(tmp_path, prefix)
    model = EXAMPLE["GPT2"](tmp_path, ctx.tasks("worker")[:workers])
    # In pieces and up to the last position; across a change of window; and one token.
    for length in (190, 60, 1):
        prompt = np.random.default_rng(length).integers(256, size=length).tolist()
        expected = without_a_cache(reference, prompt, 10)
        assert len(set(expected)) > 2
        assert list(model.generate(prompt, 10)) == expected


def test_logits_equal_numpys(ctx, tmp_path):
    expected = write_model(tmp_path).logits([5, 200, 100])
    model = EXAMPLE["GPT2"](tmp_path, ctx.tasks("worker"))
    np.testing.assert_allclose(model.read([5, 200, 100], [0, 1, 2], 64).numpy(), expected, atol=1e-4)


def test_each_worker_reads_its_own_weights_and_a_token_is_one_traced_call(ctx, tmp_path):
    write_model(tmp_path)
    model = EXAMPLE["GPT2"](tmp_path, ctx.tasks("worker"))
    assert all(stats["bytes_received"] < 1000 for stats in ctx.stats().values())
    first, second, third = ctx.tasks("worker")
    assert model.embedding.device.task == first
    for task, layer in zip((second, second, third), model.layers, strict=True):
        assert {each.device.task for pair in layer.weights.values() for each in pair} == {task}

    tokens = model.generate([1, 2], 20)
    next(tokens)
    before = ctx.stats()
    for _ in range(10):
        next(tokens)
    assert [(stats["ops"] - before[task]["ops"]) / 10 for task, stats in ctx.stats().items()] == [1, 1, 1]


def test_the_end_of_text_token_ends_the_text(ctx, tmp_path):
    expected = without_a_cache(write_model(tmp_path), [1, 2], 10)
    write_model(tmp_path, eos_token_id=expected[-1])
    model = EXAMPLE["GPT2"](tmp_path, ctx.tasks("worker"))
    assert list(model.generate([1, 2], 10)) == expected[: expected.index(expected[-1])]


def test_a_temperature_draws_from_the_softmax():
    logits = eg.asarray(np.log([0.1, 0.9], dtype=np.float32))
    assert np.mean([EXAMPLE["choose"](logits, 2.0).item() for _ in range(2000)]) == pytest.approx(0.75, abs=0.06)


def test_a_character_is_held_back_until_it_is_whole(tmp_path):
    write_model(tmp_path)
    assert list(EXAMPLE["pieces"](EXAMPLE["load_tokenizer"](tmp_path), "aé日".encode())) == ["a", "é", "日", ""]


def test_a_prompt_that_does_not_fit_and_another_architecture_are_refused(ctx, tmp_path):
    write_model(tmp_path)
    model = EXAMPLE["GPT2"](tmp_path, ctx.tasks("worker"))
    for prompt, complaint in ([], "is empty"), ([1] * 191, "room for 200 tokens, not a prompt of 191 and 10 more"):
        with pytest.raises(ValueError, match=complaint):
            model.generate(prompt, 10)
    write_model(tmp_path, model_type="llama")
    with pytest.raises(ValueError, match="not a GPT-2"):
        EXAMPLE["GPT2"](tmp_path, ctx.tasks("worker"))


def test_a_missing_folder_is_not_taken_for_a_name_on_hugging_face(tmp_path):
    for name in (str(tmp_path / "absent"), "absent/", "./absent", "a/b/c"):
        with pytest.raises(FileNotFoundError, match="is not a folder"):
            EXAMPLE["find"](name)


def test_workers_get_no_more_threads_than_the_cores_that_the_script_may_use(monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 96)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {4, 5}, raising=False)
    monkeypatch.setattr(eg, "LocalCluster", lambda workers, threads: threads)
    assert EXAMPLE["start"](3) == 2


def test_the_script_continues_a_text(tmp_path):
    expected = bytes(without_a_cache(write_model(tmp_path), b"Hi there", 12)).decode(errors="replace")
    command = [sys.executable, "-Xutf8", SCRIPT, "Hi there", "--model", tmp_path, "--tokens=12", "--workers=2"]
    assert subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout.decode() == f"Hi there{expected}\n"
