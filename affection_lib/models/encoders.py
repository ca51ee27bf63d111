"""Pretrained image encoders, which give a grid of vectors or one vector for the whole photo."""

import difflib
import inspect
import math
import re
from collections.abc import Sequence
from functools import cache, lru_cache
from itertools import dropwhile
from pathlib import Path
from typing import Any

import open_clip
import timm
import torch
from huggingface_hub import hf_hub_download
from PIL import Image
from timm.data import resolve_model_data_config
from timm.models import ResNet
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from torchvision.transforms import functional as transforms

from affection_lib.base import hardware
from affection_lib.base.errors import AffectionError
from affection_lib.base.files import read_json
from affection_lib.base.hub import Source, cached_file, check_weights, explained, load_transformers
from affection_lib.models.batches import standardise
from affection_lib.models.clip import CLIP
from affection_lib.models.features import PhotoEncoder
from affection_lib.models.frozen import few_at_a_time
from affection_lib.settings import ClipSettings, EncoderSettings

CLIP_SCALE = 0.4  # at full size, its 768 channels drown out a decoder's other inputs
LAYERS = ("conv1", "bn1", "act1", "maxpool", "layer1", "layer2", "layer3", "layer4")
IMAGENET = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
IMAGE_KEYS = {"vision_config", "image_size", "patch_size", "num_channels", "pretrained_cfg"}
MANY_PHOTOS, FEW_PHOTOS = 32, 12  # on a CPU, a batch of more than many is taken a few at a time


def grid_encoder(settings: EncoderSettings, clip: ClipSettings) -> PhotoEncoder:
    """CLIP's patches, or the last map of any image model of timm or of `transformers`."""
    name = re.sub(r"^timm/", "hf-hub:timm/", settings.name)
    if name == "clip":
        return ClipPatches(settings, clip)
    if problem := why_no_encoder(name):
        raise AffectionError(problem)
    if not known_to_timm(name):
        return TransformersGrid(settings)
    source = timm_source(name) if settings.pretrained else None
    network = load_timm(name, source, settings.pretrained, settings.size)
    return (ResNetGrid if isinstance(network, ResNet) else TimmGrid)(network, settings, source)


class ClipPatches(PhotoEncoder):
    crops = True

    def __init__(self, settings: EncoderSettings, clip: ClipSettings) -> None:
        self.clip = shared_clip(clip)
        visual, self.source = self.clip.model.visual, self.clip.source
        super().__init__(visual.image_size[0], settings.cache)
        # CLIP ignores these two, so encoders that differ only in them share their cache.
        self.settings = settings.model_copy(update={"size": self.size, "pretrained": True})
        self.width, self.tokens = visual.proj.shape[0], math.prod(visual.grid_size)

    @property
    def key(self) -> str:
        return self.clip.key

    def resize(self, photo: Image.Image) -> Image.Image:
        return self.clip.resize(photo)

    def see(self, pixels: Tensor) -> Tensor:
        tokens = self.clip.see(pixels)
        return CLIP_SCALE * (tokens[:, 1:] + self.settings.class_token * tokens[:, :1])


class ResNetGrid(PhotoEncoder):
    """The paper's encoder. The upper `trained_stages` of its four learn."""

    def __init__(self, resnet: ResNet, settings: EncoderSettings, source: Source | None) -> None:
        super().__init__(settings.size, settings.cache, frozen=not settings.trained_stages)
        self.settings, self.source, self.statistics = settings, source, _statistics(resnet)
        self.width, self.tokens = resnet.num_features, math.ceil(settings.size / 32) ** 2
        self.resnet = resnet.requires_grad_(False).to(memory_format=torch.channels_last)
        for stage in range(4, 4 - settings.trained_stages, -1):
            resnet.get_submodule(f"layer{stage}").requires_grad_(True)

    def see(self, pixels: Tensor) -> Tensor:
        images = standardise(pixels, *self.statistics)
        large = images.is_cpu and len(images) > MANY_PHOTOS
        features = self._in_parts(images) if large else self.resnet.forward_features(images)
        return features.flatten(2).transpose(1, 2)

    def _in_parts(self, images: Tensor) -> Tensor:
        """The same features, with activations recomputed for the gradient instead of kept.

        A batch of 128 would keep 6 GB, and a CPU takes longer to map that than to recompute it.
        """
        layers = nn.Sequential(*map(self.resnet.get_submodule, LAYERS))
        cut = len(LAYERS) - self.settings.trained_stages
        parts = map(layers[:cut], images.split(FEW_PHOTOS))
        return torch.cat([checkpoint(layers[cut:], part, use_reentrant=False) for part in parts])


class NetworkGrid(PhotoEncoder):
    """Any network's last map. The upper `trained_stages` quarters of its blocks learn."""

    statistics: Sequence[Sequence[float]]  # of the pixels that it expects: mean and deviation

    def __init__(self, network: Any, settings: EncoderSettings, source: Source | None) -> None:
        super().__init__(settings.size, settings.cache, frozen=not settings.trained_stages)
        self.network, self.settings, self.source = network.requires_grad_(False), settings, source
        if settings.trained_stages:
            _unfreeze(network, settings.trained_stages / 4)
        try:
            _, self.tokens, self.width = self.see_blank().shape
        except (RuntimeError, ValueError, AssertionError, TypeError, AttributeError) as error:
            raise AffectionError(
                f"The encoder '{settings.name}' gives no grid for a photo of {settings.size} "
                f"pixels ({error!s:.200}). Change its `size`, or name another."
            ) from None

    def last_map(self, images: Tensor) -> Tensor:
        """[B, width, side, side], or tokens [B, P, width] of which the last are the grid."""
        raise NotImplementedError

    def see(self, pixels: Tensor) -> Tensor:
        features = self.last_map(standardise(pixels, *self.statistics))
        if features.dim() == 4:
            return features.flatten(2).transpose(1, 2)
        _, tokens, _ = features.shape
        return features[:, -(math.isqrt(tokens) ** 2) :]  # without class tokens and registers


class TimmGrid(NetworkGrid):
    def __init__(self, network: Any, settings: EncoderSettings, source: Source | None) -> None:
        self.statistics = _statistics(network)
        super().__init__(network, settings, source)

    def last_map(self, images: Tensor) -> Tensor:
        features = self.network.forward_features(images)
        channels_last = getattr(self.network, "output_fmt", "") == "NHWC"
        return features.permute(0, 3, 1, 2) if channels_last else features


class TransformersGrid(NetworkGrid):
    def __init__(self, settings: EncoderSettings) -> None:
        import transformers  # slow, and the paper's encoders do without

        source = Source.of(settings.name)
        with source.loading():
            config = transformers.AutoConfig.from_pretrained(source.name, revision=source.commit)
            self.statistics = _preprocessing(source)
        if settings.pretrained:
            network = load_transformers(source, "AutoModel", torch.float32, learned="pooler.")
        else:
            network = transformers.AutoModel.from_config(config, dtype=torch.float32)
        network = getattr(network, "vision_model", network)  # of CLIP's or SigLIP's two towers
        any_size = "interpolate_pos_encoding" in inspect.signature(network.forward).parameters
        self.options = {"interpolate_pos_encoding": True} if any_size else {}
        super().__init__(network, settings, source)

    def last_map(self, images: Tensor) -> Tensor:
        return self.network(pixel_values=images, **self.options).last_hidden_state


def why_no_encoder(name: str) -> str:
    """What shows, without a download, that a name is no image model's; or ""."""
    remedy = "Name `clip`, one of timm's models, or an image model of the hub or its folder."
    if name == "clip" or name.startswith("timm/") or known_to_timm(name):
        return ""
    if not (Path(name).is_dir() or re.fullmatch(r"\w[\w.-]*/[\w.@-]+", name)):
        close = difflib.get_close_matches(name, timm.list_pretrained(), n=1)
        return f"No encoder '{name}'. " + (f"Did you mean {close[0]}?" if close else remedy)
    config = cached_file(name, "config.json")
    if config and not IMAGE_KEYS & set(read_json(config)):
        return f"The encoder '{name}' is not an image model. {remedy}"
    return ""


def _statistics(network: Any) -> list[Sequence[float]]:
    return [resolve_model_data_config(network)[key] for key in ("mean", "std")]


def _preprocessing(source: Source) -> Sequence[Sequence[float]]:
    """A folder may lack the file, and is then taken to expect ImageNet's statistics."""
    name = "preprocessor_config.json"
    if not source.is_local:
        hf_hub_download(source.name, name, revision=source.revision)
    given = read_json(source.folder / name) if (source.folder / name).exists() else {}
    return [given.get("image_mean", IMAGENET[0]), given.get("image_std", IMAGENET[1])]


def _unfreeze(network: nn.Module, share: float) -> None:
    """Let that share of its largest stack of blocks learn, with all that comes after."""
    stacks = [part for part in network.modules() if isinstance(part, nn.ModuleList | nn.Sequential)]
    blocks = list(max(stacks, key=lambda stack: sum(p.numel() for p in stack.parameters())))
    upper = {
        id(p) for block in blocks[-math.ceil(share * len(blocks)) :] for p in block.parameters()
    }
    for parameter in dropwhile(lambda p: id(p) not in upper, network.parameters()):
        parameter.requires_grad_(True)


def known_to_timm(name: str) -> bool:
    return timm.is_model(name) or ":" in name  # or hf-hub: and local-dir:


def timm_source(name: str) -> Source | None:
    """The repository or folder of a timm model's weights. A few have only a fixed address."""
    with explained(name):
        origin = name if ":" in name else getattr(timm.get_pretrained_cfg(name), "hf_hub_id", None)
    return Source.of(origin) if origin else None


def load_timm(name: str, source: Source | None, pretrained: bool = True, size: int = 0) -> Any:
    """A timm model without its classifier, for photos of this `size` if it is tied to one."""
    options: dict[str, Any] = {"num_classes": 0}
    if source and not source.is_local:
        pinned = f"{source.name}@{source.revision}"
        name = f"hf-hub:{pinned}" if ":" in name else name
        options["pretrained_cfg_overlay"] = {"hf_hub_id": pinned}
    with source.loading() if source else explained(name):
        model: Any = timm.create_model(name, pretrained, **options)
        if size and model.pretrained_cfg.get("fixed_input_size"):
            model = timm.create_model(name, pretrained, img_size=size, **options)
    if pretrained:
        check_weights(model, source.folder if source else name)
    return model


class PhotoVector(PhotoEncoder):
    """Its weights are in no speaker's file."""

    tokens, crops = 1, True

    def __init__(self, name: str, clip: ClipSettings) -> None:
        self.name, self.clip = name, shared_clip(clip) if name == "clip" else None
        if self.clip:
            config = open_clip.get_model_config(clip.model)
            if config is None:
                raise AffectionError(f"open_clip has no '{clip.model}'. Correct clip.model.")
            size, self.width = config["vision_cfg"]["image_size"], config["embed_dim"]
        else:
            self.recipe, self.width = _describe(name)
            size = self.recipe["input_size"][-1]
        super().__init__(size, cached=True)
        self.source = self.clip.source if self.clip else timm_source(name)

    @property
    def key(self) -> str:
        if self.clip:
            return self.clip.key
        if self.source and not self.source.weights:
            self.see_blank()  # downloads them
        return self.source.content() if self.source else self.name

    def resize(self, photo: Image.Image) -> Image.Image:
        if self.clip:
            return self.clip.resize(photo)
        side = int(self.size / self.recipe["crop_pct"])
        mode = transforms.InterpolationMode(self.recipe["interpolation"])
        return transforms.center_crop(transforms.resize(photo, side, mode), self.size)

    def see(self, pixels: Tensor) -> Tensor:
        if self.clip:
            return self.clip.see(pixels)[:, :1] @ self.clip.model.visual.proj
        model = _load(self.name, self.source, hardware.device())
        images = standardise(pixels, self.recipe["mean"], self.recipe["std"])
        return model.forward_head(few_at_a_time(model.forward_features, images))[:, None]


def shared_clip(settings: ClipSettings) -> CLIP:
    """One copy for all the networks that ask for these very weights."""
    return _clip(settings, CLIP(settings).source)


@lru_cache(maxsize=1)
def _clip(settings: ClipSettings, _source: Source) -> CLIP:
    return CLIP(settings)


@cache
def _describe(name: str) -> tuple[dict[str, Any], int]:
    """How a timm model wants its photos, and the width of what precedes its classifier."""
    if not known_to_timm(name):
        raise AffectionError(
            f"senticap.streams.encoder '{name}' is neither clip nor one of timm's models, such as "
            "vgg16.tv_in1k. Correct it."
        )
    with explained(name), torch.device("meta"):
        model: Any = timm.create_model(name, num_classes=0)
    return timm.data.resolve_model_data_config(model), model.head_hidden_size


@lru_cache(maxsize=1)
def _load(name: str, source: Source | None, device: torch.device) -> Any:
    with torch.random.fork_rng(devices=[]):
        model = load_timm(name, source)
    return model.to(device, memory_format=torch.channels_last).eval().requires_grad_(False)
