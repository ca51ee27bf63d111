"""Pretrained `transformers` models that never learn.

They stay outside their users' state dicts, so a saved speaker holds only what was trained.
"""

from collections.abc import Callable
from functools import cache, lru_cache
from typing import Any

import torch
from torch import Tensor, nn

from affection_lib.base import hardware
from affection_lib.base.errors import AffectionError
from affection_lib.base.hub import Source, load_transformers

SMOLVLMS = ("idefics3", "smolvlm")
FEW_ROWS = 32  # with more, a product waits for its arithmetic and not for its weights


def frozen_config(name: str, setting: str, kinds: tuple[str, ...] = ()) -> tuple[Any, Source]:
    """The configuration and the source of a hub model or a folder of one of these kinds."""
    import transformers  # slow, and the paper's encoders do without

    source = Source.of(name, setting)
    with source.loading(setting):
        config = transformers.AutoConfig.from_pretrained(source.name, revision=source.commit)
    if kinds and config.model_type not in kinds:
        raise AffectionError(
            f"{setting} '{name}' is a {config.model_type} model. Name one of: {', '.join(kinds)}."
        )
    return config, source


def frozen_key(source: Source, load: Callable[[], object]) -> str:
    """A digest of the model's weights and configuration, which `load` downloads if need be."""
    if not source.weights:
        load()
    return source.content("config.json")


def frozen_model(source: Source, loader: str = "AutoModel", narrow: bool = False) -> Any:
    """The model on the chosen device, loaded once. `narrow` says that it may stay in 16 bits."""
    dtype = torch.bfloat16 if narrow and hardware.precision() == "bf16" else torch.float32
    return _load(source, loader, hardware.device(), dtype, narrow)


@lru_cache(maxsize=3)  # GRIT's two encoders and one vision-language model
def _load(
    source: Source, loader: str, device: torch.device, dtype: torch.dtype, narrow: bool
) -> Any:
    # This may happen inside a training step, whose random numbers it must not disturb.
    with torch.random.fork_rng(devices=[]):
        model = load_transformers(source, loader, dtype)
    streamline_transformers(model, device.type == "cpu" and dtype == torch.bfloat16)
    if narrow and device.type == "cpu" and dtype == torch.float32:
        read_weights_in_16_bits(model)
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d):
            layer.to(memory_format=torch.channels_last)
    return model.to(device).eval().requires_grad_(False)


def few_at_a_time(see: Callable[[Tensor], Tensor], pixels: Tensor) -> Tensor:
    """`see` of the photos. A CPU is faster on batches whose activations fit in its cache."""
    return torch.cat([see(part) for part in pixels.split(2 if pixels.is_cpu else len(pixels))])


class SearchLinear(nn.Linear):
    """A frozen fp32 layer that multiplies a beam's few rows by a 16-bit copy of its weights.

    Such a product waits for memory, so it takes a third of the time. It is still computed in fp32,
    and only weights that were released in 16 bits are copied, so none moves by over 1e-7.
    """

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__(layer.in_features, layer.out_features, device="meta")
        self.weight, self.bias = weight, bias = layer.weight, layer.bias

        @cache  # on first use, and once for all the speakers that share the layer
        def packed() -> Any:
            some_rows = weight[:: 1 + len(weight) // 16]
            is_exact = torch.allclose(some_rows.half().float(), some_rows, rtol=0, atol=1e-7)
            return torch.ops.quantized.linear_prepack_fp16(weight, bias) if is_exact else None

        self.packed = packed

    def forward(self, inputs: Tensor) -> Tensor:
        searching = not torch.is_grad_enabled() and inputs.shape[:-1].numel() <= FEW_ROWS
        if searching and (packed := self.packed()) is not None:
            return torch.ops.quantized.linear_dynamic_fp16(inputs, packed)
        return super().forward(inputs)


def read_weights_in_16_bits(model: nn.Module) -> None:
    # Apple's processors lack the kernel, and PyTorch is retiring those beside it.
    has_kernel = hasattr(torch.ops.quantized, "linear_prepack_fp16")
    if has_kernel and torch.backends.quantized.engine in ("x86", "fbgemm"):
        for name, layer in list(model.named_modules()):
            if type(layer) is nn.Linear:
                model.set_submodule(name, SearchLinear(layer))


def streamline_transformers(model: Any, bf16_cpu: bool) -> None:
    """Swap slow modules for equivalents. Each encoder takes about half the time."""
    for name, module in list(model.named_modules()):
        if type(module).__name__.endswith("FrozenBatchNorm2d"):  # two passes in fp32
            fused = nn.BatchNorm2d(len(module.weight))
            fused.load_state_dict(module.state_dict(), strict=False)
            model.set_submodule(name, fused)
        elif bf16_cpu and type(module).__name__ == "GELUTanh":  # bf16 cannot tell them apart
            model.set_submodule(name, nn.GELU())
    if bf16_cpu and model.config.model_type in SMOLVLMS:  # others may need a mask
        from transformers import AttentionInterface  # slow, and CLIP does without

        AttentionInterface.register("by_head", _attend_by_head)
        model.set_attn_implementation({"vision_config": "by_head"})


def _attend_by_head(
    _: nn.Module,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    *__: Any,
    scaling: float,
    **___: Any,
) -> tuple[Tensor, None]:
    """Unmasked attention over [B, heads, L, size]. One head's scores fit in the CPU's cache."""
    heads = zip(*(part.flatten(0, 1) for part in (queries * scaling, keys, values)), strict=True)
    mixed = torch.stack([(query @ key.T).softmax(1) @ value for query, key, value in heads])
    return mixed.view(queries.shape).transpose(1, 2), None
