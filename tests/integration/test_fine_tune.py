"""The fine-tuning example, on a small model with random weights."""

import re
import subprocess
import sys

import pytest
import torch
import transformers

from support import ROOT


@pytest.mark.timeout(240)
def test_it_survives_a_killed_worker_and_pytorch_gets_the_same_accuracy(tmp_path):
    torch.manual_seed(0)
    config = transformers.ResNetConfig(embedding_size=16, hidden_sizes=[32], depths=[1], layer_type="basic")
    transformers.ResNetModel(config).save_pretrained(tmp_path)
    command = [sys.executable, ROOT / "examples" / "fine_tune.py", f"--model={tmp_path}", "--rate=0.02", "--steps=120"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert re.search(r"step 44: .*\nlost /job:worker.*task:2.*\nstep 40: ", done.stdout), done.stdout
    on_mesh, in_pytorch = re.findall(r"accuracy .* ([\d.]+)%", done.stdout)
    assert on_mesh == in_pytorch and float(on_mesh) > 80
