"""Whole models, built from configs with no download. Each has a tiny variant for tests."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
import transformers
from torch import Tensor


@dataclass(frozen=True)
class Model:
    architecture: str  # a class of `transformers`
    reads: Literal["text", "text pair", "one token", "images", "sound"]
    config: dict[str, Any]  # where it differs from the defaults of the architecture
    tiny_config: dict[str, Any]
    checkpoint: str | None = None
    adjust: Callable[[Any, bool], None] | None = None  # takes a random model, and `tiny`

    def build(
        self,
        *,
        tiny: bool = False,
        pretrained: bool = False,
        dtype: torch.dtype = torch.float32,
        dropout: bool = True,
    ) -> Any:
        """The model in eval mode. Unless `pretrained`, its weights are random but repeatable."""
        architecture = getattr(transformers, self.architecture)
        defaults = {} if dropout else architecture.config_class().to_dict()
        rates = {name: 0.0 for name, x in defaults.items() if "drop" in name and type(x) is float}
        if pretrained and self.checkpoint and not tiny:
            return architecture.from_pretrained(self.checkpoint, **rates).to(dtype).eval()
        changes = self.config | (self.tiny_config if tiny else {}) | rates
        config = architecture.config_class(**changes)
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            module = architecture(config)
            if self.adjust:
                self.adjust(module, tiny)
            return module.to(dtype).eval()

    def inputs(self, module: Any, *, batch: int = 2, length: int = 16) -> dict[str, Any]:
        """Keyword arguments for `module`, whose first output is the one to compare."""
        generator = torch.Generator().manual_seed(1)
        if self.reads == "images":
            side = getattr(module.config, "image_size", 224)
            pixels = torch.randn(batch, 3, side, side, generator=generator)
            return {"pixel_values": pixels.to(module.dtype)}
        if self.reads == "sound":  # a token stands for 20 ms, which is 320 samples
            samples = torch.randn(batch, 320 * length, generator=generator)
            return {"input_values": samples.to(module.dtype)}
        ids = torch.randint(module.config.vocab_size, (batch, length), generator=generator)
        if self.reads == "one token":
            return {"input_ids": ids[:, -1:].clone(), **_filled_cache(module, ids[:, :-1])}
        mask = torch.ones_like(ids)
        mask[1:, length - length // 4 :] = 0  # a real batch is padded
        inputs = {"input_ids": ids, "attention_mask": mask, "use_cache": False}
        return inputs | ({"decoder_input_ids": ids.flip(1)} if self.reads == "text pair" else {})

    def labelled_inputs(self, module: Any, *, batch: int, length: int) -> dict[str, Any]:
        """With these, the first output is a loss. An encoder has none, and gets a `target`."""
        inputs = self.inputs(module, batch=batch, length=length)
        generator = torch.Generator().manual_seed(2)
        if self.reads == "images":
            labels = torch.randint(module.config.num_labels, (batch,), generator=generator)
            return inputs | {"labels": labels}
        if module.can_generate():
            module.loss_type = "ForCausalLM"  # its default, but for a warning that breaks the graph
            return inputs | {
                "labels": inputs["input_ids"].where(inputs["attention_mask"] > 0, -100)
            }
        target = torch.randn(batch, length, module.config.hidden_size, generator=generator)
        return inputs | {"target": target.to(module.dtype)}

    def run(self, module: Any, inputs: dict[str, Any]) -> tuple[Tensor, ...]:
        """The output to compare, and then what a decoder has to keep for its next token."""
        return _decode(module, **inputs) if self.reads == "one token" else (module(**inputs)[0],)


def _tensors_of(cache: Any) -> list[Tensor]:
    return [x for layer in cache.layers for x in (layer.keys, layer.values)]


@torch.no_grad()
def _filled_cache(module: Any, prompt: Tensor) -> dict[str, Tensor]:
    cache = module(prompt.to(module.device), use_cache=True).past_key_values
    return {f"past{n}": x.contiguous() for n, x in enumerate(_tensors_of(cache))}


def _decode(module: Any, input_ids: Tensor, **past: Tensor) -> tuple[Tensor, ...]:
    """One step of `generate`. Each call has a cache object of its own, so `past` never grows."""
    cache, tensors = transformers.DynamicCache(config=module.config), list(past.values())
    for layer, keys, values in zip(cache.layers, tensors[::2], tensors[1::2], strict=True):
        layer.lazy_initialization(keys, values)
        layer.keys, layer.values = keys, values
    logits = module(input_ids, past_key_values=cache, use_cache=True).logits
    return logits, *_tensors_of(cache)


def _adjust_mobilenet(module: Any, tiny: bool) -> None:
    """Its own random weights let the signal vanish, and its config has no number of blocks."""
    for layer in module.modules():
        if hasattr(layer, "convolution"):
            follows = "relu" if layer.activation else "linear"
            torch.nn.init.kaiming_normal_(layer.convolution.weight, nonlinearity=follows)
    if tiny:
        del module.mobilenet_v2.layer[2:]


_TINY_TRANSFORMER = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_attention_heads": 4,
    "num_hidden_layers": 2,
}
_TINY_VOCABULARY = {"vocab_size": 256, "bos_token_id": 1, "eos_token_id": 2}

MODELS = {
    "gpt2": Model(
        "GPT2LMHeadModel",
        "text",
        {},
        {"n_embd": 64, "n_head": 4, "n_layer": 2, "n_positions": 128, **_TINY_VOCABULARY},
        "openai-community/gpt2",
    ),
    "minilm": Model(
        "BertModel",
        "text",
        {"hidden_size": 384, "intermediate_size": 1536, "num_hidden_layers": 6},
        {**_TINY_TRANSFORMER, **_TINY_VOCABULARY},
        "sentence-transformers/all-MiniLM-L6-v2",
    ),
    "t5": Model(
        "T5ForConditionalGeneration",
        "text pair",
        {"decoder_start_token_id": 0},
        {
            "d_model": 64,
            "d_kv": 16,
            "d_ff": 128,
            "num_heads": 4,
            "num_layers": 2,
            "vocab_size": 256,
        },
        "google-t5/t5-small",
    ),
    "resnet50": Model(
        "ResNetForImageClassification",
        "images",
        {"num_labels": 1000},
        {
            "embedding_size": 16,
            "hidden_sizes": [32, 64],
            "depths": [1, 2],
            "image_size": 32,
            "num_labels": 10,
        },
        "microsoft/resnet-50",
    ),
    "llama": Model(
        "LlamaForCausalLM",
        "text",
        {
            "hidden_size": 768,
            "intermediate_size": 2048,
            "num_attention_heads": 12,
            "num_key_value_heads": 4,
            "num_hidden_layers": 12,
        },
        {"num_key_value_heads": 2, **_TINY_TRANSFORMER, **_TINY_VOCABULARY},
    ),
    "vit": Model(
        "ViTForImageClassification",
        "images",
        {"num_labels": 1000},
        {"image_size": 32, "patch_size": 8, "num_labels": 10, **_TINY_TRANSFORMER},
    ),
    "mobilenet": Model(
        "MobileNetV2ForImageClassification",
        "images",
        {"num_labels": 1000},
        {"depth_multiplier": 0.02, "finegrained_output": False, "image_size": 32, "num_labels": 10},
        adjust=_adjust_mobilenet,
    ),
    "convnext": Model(
        "ConvNextForImageClassification",
        "images",
        # With the default scale of 1e-6, no check would see what the blocks compute.
        {"num_labels": 1000, "layer_scale_init_value": 0.5},
        {
            "num_stages": 2,
            "hidden_sizes": [16, 32],
            "depths": [1, 1],
            "image_size": 32,
            "num_labels": 10,
        },
    ),
}
MODELS |= {f"{name}_decode": replace(MODELS[name], reads="one token") for name in ("gpt2", "llama")}


def _keep_the_signal(module: Any, tiny: bool) -> None:
    """With its own random weights the signal vanishes, and denormal numbers slow everyone."""
    for layer in module.modules():
        if isinstance(layer, torch.nn.Conv2d):
            torch.nn.init.kaiming_normal_(layer.weight)
        elif isinstance(layer, torch.nn.BatchNorm2d):
            torch.nn.init.ones_(layer.weight)


def _sized(width: int, inner: int, heads: int, layers: int, **others: Any) -> dict[str, Any]:
    sizes = zip(_TINY_TRANSFORMER, (width, inner, heads, layers), strict=True)
    return dict(sizes) | others


_B0 = {"width_coefficient": 1.0, "depth_coefficient": 1.0, "image_size": 224, "hidden_dim": 1280}
_BART = {"d_model": 512, "encoder_ffn_dim": 2048, "decoder_ffn_dim": 2048}
_BART |= {"encoder_layers": 3, "decoder_layers": 3}
_DISENTANGLED = {
    "relative_attention": True,
    "pos_att_type": ["p2c", "c2p"],
    "position_buckets": 256,
}
_GEMMA = {"head_dim": 128, "num_key_value_heads": 2, "vocab_size": 32_000}

# These are only timed, and have no tiny variant.
ALL_MODELS = MODELS | {
    "pythia": Model("GPTNeoXForCausalLM", "text", _sized(512, 2048, 8, 6), {}),
    "gemma2": Model("Gemma2ForCausalLM", "text", _sized(640, 2560, 4, 6, **_GEMMA), {}),
    "bloom": Model(
        "BloomForCausalLM",
        "text",
        {"hidden_size": 512, "n_head": 8, "n_layer": 6, "vocab_size": 32_000},
        {},
    ),
    "deberta": Model("DebertaV2Model", "text", _sized(384, 1536, 6, 6, **_DISENTANGLED), {}),
    "bart": Model("BartModel", "text pair", _BART, {}),
    "wav2vec2": Model("Wav2Vec2Model", "sound", {"num_hidden_layers": 4}, {}),
    "swin": Model("SwinForImageClassification", "images", {"num_labels": 1000}, {}),
    "segformer": Model("SegformerForSemanticSegmentation", "images", {"num_labels": 150}, {}),
    "efficientnet": Model(
        "EfficientNetForImageClassification",
        "images",
        {"num_labels": 1000, **_B0},
        {},
        adjust=_keep_the_signal,
    ),
    "regnet": Model(
        "RegNetForImageClassification",
        "images",
        {"num_labels": 1000, "depths": [1, 2, 4, 1]},
        {},
    ),
}
