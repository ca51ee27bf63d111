"""Pretrained models: one revision of each, and only if its weights are whole. Needs no torch.

A hub model's revision is its commit, and a local one's is a digest of its files.
"""

import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from pickle import UnpicklingError
from typing import Any, Self

import huggingface_hub as hub
from huggingface_hub import constants
from safetensors import SafetensorError, safe_open

from affection_lib.base.errors import AffectionError, some
from affection_lib.base.fingerprints import digest, file_digest, path_digest
from affection_lib.base.progress import say
from affection_lib.profiles import load_settings

Revisions = Mapping[str, str | None]

USED: dict[str, str | None] = {}  # the models behind what this process computes
_held: dict[str, str | None] = {}

WEIGHTS = (".safetensors", ".bin", ".pt", ".pth")
MODEL_FILES = (*WEIGHTS, ".json", ".txt", ".model", ".jinja")  # and not its README or licence
COMMIT = re.compile(r"[0-9a-f]{40}")
FETCH = (
    "On a node without a network, first run this where there is one, with the same HF_HOME: "
    "affection fetch PROFILE"
)

# Some sites set this timeout to years, to mean none, and over 24 days it crashes the hub's client.
constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, 24 * 3600)


def held(name: str) -> str | None:
    """The revision that a model must have, or None if any will do."""
    revisions = {**_built_in(), **_held}
    short = Path(name).name if Path(name).exists() else name  # provenance.json holds no paths
    return revisions.get(name, revisions.get(short))


@contextmanager
def holding(revisions: Revisions) -> Iterator[None]:
    """Models that are built meanwhile take these revisions."""
    earlier = dict(_held)
    _held.update(revisions)
    try:
        yield
    finally:
        _held.clear()
        _held.update(earlier)


def start_from(revisions: Revisions, *inherited: Revisions) -> None:
    """Begin a result under these revisions. It rests on earlier ones, and so on their models."""
    _held.clear()
    _held.update(revisions)
    USED.clear()
    USED.update(pair for models in inherited for pair in models.items())


def local_revision(path: Path, suffixes: tuple[str, ...] | None = MODEL_FILES) -> str:
    files = _files(path, suffixes) if path.is_dir() else [path]
    return digest([_content(file, path_digest(file)) for file in files])


def changed_models(models: Revisions, pinned: Revisions) -> list[str]:
    """Those of a result's models whose content is not what a run would load now."""

    def same(name: str, earlier: str) -> bool:
        if Path(name).exists():
            return local_revision(Path(name)) == earlier
        return pinned.get(name) in (earlier, None) or _same_files(name, earlier, pinned[name])

    return [name for name, earlier in models.items() if earlier and not same(name, earlier)]


@cache
def _same_files(name: str, earlier: str, commit: str) -> bool:
    """Whether a new commit has the files that were used of an earlier one. None comes twice."""
    used = _files(Source(name, earlier).folder, MODEL_FILES)
    try:
        new = [Path(hub.hf_hub_download(name, file.name, revision=commit)) for file in used]
    except OSError:
        return False
    return bool(used) and list(map(_blob, used)) == list(map(_blob, new))


def _files(folder: Path, suffixes: tuple[str, ...] | None) -> list[Path]:
    files = sorted(filter(Path.is_file, folder.glob("*")))
    return [file for file in files if suffixes is None or file.suffix in suffixes]


def _blob(file: Path) -> str:
    """A digest of a file. The hub's cache has already named it by one."""
    stored = file.resolve()
    return stored.name if stored.parent.name == "blobs" else _content(file, path_digest(file))


@cache
def _built_in() -> Revisions:
    return load_settings("paper").revisions


@cache
def _content(file: Path, _state: object) -> str:
    return file_digest(file)


class MissingModel(AffectionError, OSError):
    """Also an OSError, as the libraries' own errors are."""


@dataclass(frozen=True)
class Source:
    """A repository on the hub, or a local folder or file, at one revision."""

    name: str
    revision: str

    @classmethod
    def of(cls, name: str, setting: str = "its name", config: str = "config.json") -> Self:
        """The revision that is held; failing that, the newest one that has this `config` file."""
        name = re.sub(r"^(hf[-_]hub|local-dir):", "", name)  # as timm and open_clip write them
        if Path(name).exists():
            revision = local_revision(Path(name))
            # 0.1.0 recorded a digest of every file.
            if held(name) not in (None, revision) and held(name) != local_revision(
                Path(name), None
            ):
                raise AffectionError(
                    f"The files in {name} have changed since a saved model was trained on them. "
                    "Restore them, or train it again."
                )
            return cls(name, revision)
        name, _, branch = name.partition("@")
        asked = branch or held(name)
        if asked and COMMIT.fullmatch(asked):
            return cls(name, asked)
        with explained(name, setting):
            return cls(name, Path(hub.hf_hub_download(name, config, revision=asked)).parent.name)

    @property
    def is_local(self) -> bool:
        return not COMMIT.fullmatch(self.revision)

    @property
    def commit(self) -> str | None:
        return None if self.is_local else self.revision

    @property
    def folder(self) -> Path:
        if self.is_local:
            return Path(self.name)
        repository = "--".join(["models", *self.name.split("/")])
        return Path(constants.HF_HUB_CACHE, repository, "snapshots", self.revision)

    @property
    def weights(self) -> list[Path]:
        """Those of its files of weights that are at hand."""
        return _files(self.folder, WEIGHTS[:1]) or _files(self.folder, WEIGHTS)

    def use(self) -> None:
        """Note that results depend on this model."""
        USED[self.name] = self.revision

    def content(self, *others: str) -> str:
        """A digest of its weights, which must be at hand, and of these other files."""
        self.use()
        files = [*self.weights, *(self.folder / name for name in others)]
        return self.revision if self.is_local else digest(list(map(_blob, files)))

    @contextmanager
    def loading(self, setting: str = "its name") -> Iterator[None]:
        """Wrap the call that loads it."""
        remedy = "" if self.is_local else f"If a download was cut short, delete {self.folder}. "
        place = setting if self.is_local else f"{setting}, and its commit under `revisions`"
        with explained(self.name, place, remedy):
            self._mend()
            yield
        self.use()

    def _mend(self) -> None:
        """Fetch again any file of weights that was cut short."""
        for file in (self.folder, *self.folder.glob("*.safetensors")):
            if file.suffix == ".safetensors" and not is_whole(file):
                if self.is_local:
                    raise AffectionError(f"{file} is cut short or damaged. Copy it again.")
                say(f"{file} is cut short or damaged, so it is fetched again.")
                hub.hf_hub_download(
                    self.name, file.name, revision=self.revision, force_download=True
                )


@contextmanager
def explained(name: str, setting: str = "its name", remedy: str = "") -> Iterator[None]:
    try:
        yield
    except (OSError, RuntimeError, ValueError, SafetensorError, UnpicklingError, EOFError) as error:
        cause = str(error).partition("\n")[0][:200]  # each library has its own error
        raise MissingModel(
            f"Cannot load the model '{name}' ({cause}). Check {setting}. {remedy}{FETCH}"
        ) from None


def cached_file(name: str, file: str) -> Path | None:
    """A file of a model's folder, or of its held or newest revision if that has been downloaded."""
    if Path(name).is_dir():
        return next(Path(name).glob(file), None)
    found = hub.try_to_load_from_cache(name, file, revision=held(name))
    return Path(found) if isinstance(found, str) else None


def is_whole(weights: Path) -> bool:
    """Whether a safetensors file is as long as its header says."""
    try:
        with safe_open(weights, "np"):
            return True
    except SafetensorError:
        return False


def check_weights(model: Any, place: object, missing: Collection[str] = ()) -> None:
    """Refuse a model that was loaded from `place` without some of its weights, or with NaN."""
    remedy = "Get a sound copy, or use another model."
    if missing:
        raise AffectionError(f"{place} lacks the weights {some(sorted(missing), 3)}. {remedy}")
    weights = model.state_dict().items()
    if broken := [name for name, tensor in weights if not tensor.float().sum().isfinite()]:
        raise AffectionError(f"{place} holds NaN or infinity in {some(broken, 3)}. {remedy}")


def load_transformers(source: Source, loader: str, dtype: Any, learned: str | None = None) -> Any:
    """A `transformers` model. Only the weights under the prefix `learned` may be absent."""
    import transformers  # slow, and CLIP does without

    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()  # it would list the task heads that we leave out
    with source.loading():
        # With kernels, a GPU would download compiled code, which `affection fetch` cannot.
        model, found = getattr(transformers, loader).from_pretrained(
            source.name,
            revision=source.commit,
            dtype=dtype,
            use_kernels=False,
            output_loading_info=True,
        )
    missing = [key for key in found["missing_keys"] if not (learned and key.startswith(learned))]
    check_weights(model, source.folder, missing)
    return model


def load_tokenizer(source: Source) -> Any:
    from transformers import AutoTokenizer

    with source.loading():
        return AutoTokenizer.from_pretrained(source.name, revision=source.commit)
