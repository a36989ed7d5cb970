"""Whole architectures, small and with random weights, against PyTorch: outputs and every gradient, on a mesh."""

import pytest
import torch
import transformers as hf
from torch import nn

import eagerly as eg
from torch_models import assert_same, assert_trains_alike

SMALL = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 24}
TWO_SIDES = {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in {"layers": 1, "attention_heads": 2, "ffn_dim": 24}.items()
} | {"d_model": 16}
WORDS = {"vocab_size": 30, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "use_cache": False}


def ids(length=6):
    return torch.randint(3, 30, (3, length))


def text():
    return {"input_ids": ids(), "attention_mask": (torch.arange(6) < torch.tensor([[6], [4], [5]])).long()}


def images(side=32):
    return {"pixel_values": torch.randn(3, 3, side, side)}


def resnet(**more):
    return hf.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], **more)


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Sequential(nn.Conv2d(3, 4, 3, padding=1, padding_mode="reflect"), nn.GroupNorm(2, 4), nn.SiLU())
        self.down = nn.Sequential(nn.MaxPool2d(2), nn.Conv2d(4, 8, 3, padding="same"), nn.InstanceNorm2d(8), nn.PReLU())
        self.up, self.last = nn.ConvTranspose2d(8, 4, 2, 2), nn.Conv2d(16, 2, 1)

    def forward(self, pixel_values):
        low = self.down(high := self.first(pixel_values))
        smooth = nn.functional.interpolate(low, scale_factor=2, mode="bilinear")
        return self.last(torch.cat([high, self.up(low), smooth], 1))


ARCHITECTURES = {
    "bert": lambda: (hf.BertForMaskedLM(hf.BertConfig(**SMALL, **WORDS)), text() | {"labels": ids()}),
    "gpt2": lambda: (hf.GPT2LMHeadModel(hf.GPT2Config(n_embd=16, n_layer=1, n_head=2, **WORDS)), text()),
    "llama": lambda: (hf.LlamaForCausalLM(hf.LlamaConfig(**SMALL, **WORDS, num_key_value_heads=1)), text()),
    "resnet": lambda: (hf.ResNetForImageClassification(resnet()), images()),
    "vit": lambda: (hf.ViTModel(hf.ViTConfig(**SMALL, image_size=32, patch_size=8)), images()),
    "t5": lambda: (
        hf.T5ForConditionalGeneration(
            hf.T5Config(d_model=16, d_kv=8, d_ff=24, num_layers=1, num_heads=2, decoder_start_token_id=0, **WORDS)
        ),
        text() | {"labels": ids(4)},
    ),
    "whisper": lambda: (
        hf.WhisperModel(hf.WhisperConfig(**TWO_SIDES, **WORDS, num_mel_bins=8, max_source_positions=10)),
        {"input_features": torch.randn(3, 8, 20), "decoder_input_ids": ids()},
    ),
    "detr": lambda: (
        hf.DetrForObjectDetection(
            hf.DetrConfig(**TWO_SIDES, backbone_config=resnet(out_features=["stage2"]), num_queries=4)
        ),
        images(),
    ),
    "wav2vec2": lambda: (
        hf.Wav2Vec2ForCTC(
            hf.Wav2Vec2Config(
                **SMALL, conv_dim=[8, 8], conv_stride=[5, 2], conv_kernel=[10, 3], num_conv_pos_embedding_groups=2
            )
        ),
        {"input_values": torch.randn(3, 200)},
    ),
    "convnext": lambda: (
        hf.ConvNextModel(
            hf.ConvNextConfig(num_stages=2, hidden_sizes=[8, 16], depths=[1, 1], layer_scale_init_value=1.0)
        ),
        images(),
    ),
    "swin": lambda: (
        hf.SwinModel(hf.SwinConfig(image_size=32, embed_dim=8, depths=[2, 1], num_heads=[2, 2], window_size=4)),
        images(),
    ),
    "mixtral": lambda: (
        hf.MixtralForCausalLM(
            # By default the experts run in a custom op of the library's own, which cannot be imported.
            hf.MixtralConfig(**SMALL, **WORDS, num_key_value_heads=1, experts_implementation="batched_mm")
        ),
        text(),
    ),
    "mamba": lambda: (hf.MambaModel(hf.MambaConfig(hidden_size=16, num_hidden_layers=1, **WORDS)), text()),
    "lstm": lambda: (nn.LSTM(4, 5, 2, batch_first=True, bidirectional=True), {"input": torch.randn(3, 4, 4)}),
    "unet": lambda: (UNet(), images(8)),
}  # fmt: skip


@pytest.mark.timeout(180)
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_outputs_and_gradients_are_pytorchs(name, module_ctx):
    torch.manual_seed(0)
    module, inputs = ARCHITECTURES[name]()
    mesh = eg.Mesh(module_ctx.tasks("worker"))
    model = eg.from_torch(module.eval(), (), inputs, device=mesh)
    assert_trains_alike(module, model, (), inputs, place=mesh.shard)
    split = model.placed(mesh, split=lambda name, shape: 0 if len(shape) > 1 else None)
    assert_trains_alike(module, split, (), inputs, place=mesh.shard, wrap=eg.function)


def test_an_output_keeps_its_class_through_a_traced_function(module_ctx):
    module, inputs = ARCHITECTURES["bert"]()
    model = eg.from_torch(module.eval(), (), inputs, device=module_ctx.tasks("worker")[0])
    expected, traced = module(**inputs), eg.function(model)
    for _ in range(2):
        found = traced(**{name: eg.asarray(x.numpy()) for name, x in inputs.items()})
        assert type(found) is type(expected) and found.attentions is None
        assert_same([found.loss, found["logits"], found[1]], [expected.loss, expected.logits, expected.logits])
