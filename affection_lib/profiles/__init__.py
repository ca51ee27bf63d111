"""From a profile's name or file, and `key=value` overrides, to validated settings."""

import copy
import difflib
import json
import os
import re
import reprlib
import shlex
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from types import NoneType
from typing import Annotated, Any, get_args, get_origin

from pydantic import ValidationError
from ruamel.yaml import YAML, YAMLError
from ruamel.yaml.nodes import MappingNode, Node, SequenceNode

from affection_lib.base.errors import AffectionError
from affection_lib.base.files import is_file, read_text
from affection_lib.base.progress import is_live
from affection_lib.settings import Section, Settings, normalise_label

BUILT_IN = {name: Path(__file__).with_name(f"{name}.yaml") for name in ("sample", "paper")}
LABEL_KEYS = ("decoding.emotion", "steering.emotions", "metrics.reference_emotions")
ADJECTIVES = "classifiers.clip.adjectives."  # a label follows

Profile = str | Path | Settings | dict[str, Any]
Overrides = str | Sequence[str]

MAX_BYTES = 128 << 10
MAX_VALUES = 20_000  # with every alias written out
MAX_DEPTH = 20
TAG = "tag:yaml.org,2002:"
NUMBERS = (f"{TAG}int", f"{TAG}float", f"{TAG}timestamp")


def load_settings(profile: Profile = "sample", overrides: Overrides = ()) -> Settings:
    """The settings of `sample`, `paper` or a YAML file, then overrides such as "seed=1".

    `profile` may also be settings, as they are or as a run saved them.
    """
    profile = profile.model_dump() if isinstance(profile, Settings) else profile
    if isinstance(profile, dict):
        layers = [*_layers("paper"), (profile["name"], profile)]
    else:
        layers = _layers(str(profile))
    layers += [(_option(), _override(item)) for item in split_overrides(overrides)]
    tree: dict[str, Any] = {}
    for _, layer in layers:
        tree = merge(tree, layer)
    try:
        settings = Settings.model_validate(tree)
        if changes := _in_place_of_disabled(settings):
            settings = Settings.model_validate(merge(tree, changes))
    except ValidationError as error:
        raise AffectionError(_explain(error, layers)) from None

    # figures/sample is tracked by git, so no other data may run under that name.
    named = (value for key, value in flatten(settings.model_dump()).items() if accepts(key, Path))
    bundled = settings.data.annotations == "bundled" and all(v in (None, "bundled") for v in named)
    if settings.name.casefold().rstrip(". ") == "sample" and not bundled:
        return settings.model_copy(update={"name": "sample-custom"})
    return settings


def _in_place_of_disabled(settings: Settings) -> dict[str, Any]:
    """Where a setting names a model that is switched off, the paper's own takes its place."""
    off = settings.disabled_backbones
    changes: dict[str, Any] = {}
    if settings.explain.speaker in off:
        changes["explain"] = {"speaker": "sat"}
    if settings.studies.turing.backbone in off:
        changes["studies"] = {"turing": {"backbone": "sat"}}
    if not settings.classifiers.bert.enabled:
        changes["metrics"] = {"classifier": "lstm"}
    return changes


def split_overrides(overrides: Overrides) -> list[str]:
    """Overrides as a list. Papermill's `-p` can only pass them as one string."""
    if isinstance(overrides, str):
        with suppress(ValueError):  # a quote left open
            return shlex.split(overrides)
    elif isinstance(overrides, Sequence) and all(isinstance(item, str) for item in overrides):
        return list(overrides)
    raise AffectionError(f"Overrides look like 'pragmatics.beta=0.5', not {overrides!r}.")


def as_overrides(section: str, changes: dict[str, Any]) -> list[str]:
    """Keyword arguments for one section, in the form that `load_settings` takes."""
    flat = flatten(changes, f"{section}." if section else "").items()
    return [
        f"{key}={value if isinstance(value, Path | str) and accepts(key, Path) else _json(value)}"
        for key, value in flat
    ]


def _json(value: Any) -> str:
    return json.dumps(value, default=lambda odd: odd.item() if hasattr(odd, "item") else str(odd))


def flatten(tree: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested settings under dotted keys."""
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        nested = isinstance(value, dict) and value
        flat |= flatten(value, f"{prefix}{key}.") if nested else {f"{prefix}{key}": value}
    return flat


def _layers(profile: str, seen: tuple[Path, ...] = ()) -> list[tuple[str, dict[str, Any]]]:
    """The profile and those it extends, the most basic first."""
    path = BUILT_IN.get(profile) or _absolute(profile, Path.cwd())
    if not is_file(path):
        raise AffectionError(f"No profile '{profile}'. Give sample, paper or a YAML file's path.")
    if path.resolve() in seen:
        raise AffectionError(f"{path} extends itself. End the chain with sample or paper.")
    tree = copy.deepcopy(_parsed(read_text(path, MAX_BYTES), str(path))) or {}
    if not isinstance(tree, dict):
        raise AffectionError(f"{path} is not a profile: expected 'key: value' lines.")
    base = tree.pop("extends", None if profile == "paper" else "sample")
    layer = (profile, {"name": path.stem} | _nest(tree, path.parent))
    if base is None:
        return [layer]
    base = base if str(base) in BUILT_IN else _absolute(str(base), path.parent)
    return [*_layers(str(base), (*seen, path.resolve())), layer]


def _option() -> str:
    return "overrides" if is_live() else "--set"


def _override(item: str) -> dict[str, Any]:
    key, equals, text = item.partition("=")
    if not (equals and key):
        raise AffectionError(
            f"{_option()} {item}: expected key=value, such as pragmatics.beta=0.5."
        )
    verbatim = key == "name" or (accepts(key, Path) and not re.match(r"null$|[\[{]|$", text))
    return _nest(
        {key: text if verbatim else parse_yaml(text, f"{_option()} {item}", key)}, Path.cwd()
    )


def _nest(tree: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Expand dotted keys, anchor relative paths in `folder`, and spell labels as corpora do."""

    def settle(key: str, value: Any) -> Any:
        if isinstance(value, list):
            return [settle(key, item) for item in value]
        if not isinstance(value, str) or value == "bundled":
            return value
        if accepts(key, Path):
            return os.path.realpath(_absolute(value, folder))
        return normalise_label(value) if key in LABEL_KEYS else value

    nested: dict[str, Any] = {}
    for key, value in flatten(tree).items():
        if value is None and accepts(key, Section) and not accepts(key, NoneType):
            continue  # a heading whose lines are all commented out
        value = settle(key, value)
        if key.startswith(ADJECTIVES):
            key = ADJECTIVES + normalise_label(key.removeprefix(ADJECTIVES))
        for part in reversed(split_key(key)):
            value = {part: value}
        nested = merge(nested, value)
    return nested


def _absolute(path: str, folder: Path) -> Path:
    if "\0" in path:
        raise AffectionError(f"{path!r} is not a path. In YAML, put backslashes in single quotes.")
    return folder / os.path.expanduser(path)  # noqa: PTH111 (Path's raises on ~x.csv)


def merge(base: dict[str, Any], over: dict[str, Any]) -> dict[str, Any]:
    """Nested settings, with those of `over` winning."""
    merged = dict(base)
    for key, value in over.items():
        both = isinstance(value, dict) and isinstance(base.get(key), dict)
        merged[key] = merge(base[key], value) if both else value
    return merged


def _explain(error: ValidationError, layers: list[tuple[str, dict[str, Any]]]) -> str:
    known = list(flatten(layers[0][1]))
    known = sorted({key.rsplit(".", depth)[0] for key in known for depth in range(4)})
    lines: dict[str, str] = {}
    for problem in error.errors():
        # Pydantic names a union's members in the location; users never wrote those.
        parts = [part for part in map(str, problem["loc"]) if "[" not in part]
        key = ".".join(parts)
        sources = [
            source
            for source, layer in layers
            if any(f"{name}.".startswith(f"{key}.") for name in flatten(layer))
        ]
        if problem["type"] == "extra_forbidden":
            close = [name for name in sorted(known, key=len) if name.endswith(f".{key}")]
            close = close[:3] or difflib.get_close_matches(key, known, n=1)
            remedy = f"Did you mean {' or '.join(close)}?" if close else f"See {BUILT_IN['paper']}."
            message = f"unknown setting. {remedy}"
        elif accepts(key, Path):
            message = f"expected a path, got {reprlib.repr(problem['input'])}."
        else:
            message = f"{problem['msg']}; got {reprlib.repr(problem['input'])}."
        lines.setdefault(key, f"{(sources or [layers[-1][0]])[-1]}: {key}: {message}")
    return "\n".join(lines.values())


def parse_yaml(text: str, source: str, key: str = "") -> Any:
    """A profile, or the value of one `key`. Where a setting is text, 007 stays 007."""
    yaml = YAML(typ="safe", pure=True)  # YAML 1.2, where 1e-4 is a number and `no` is a word
    too_large = AffectionError(
        f"{source} is over the limit of {MAX_VALUES:,} values or {MAX_DEPTH} levels, counting "
        "every use of an alias. List only the settings that you change."
    )
    try:
        if (document := yaml.compose(text)) is None:
            return None
        for count, (place, node, depth) in enumerate(_walk(document, key, 0)):
            if count > MAX_VALUES or max(depth, place.count(".")) > MAX_DEPTH:
                raise too_large
            if node.tag in NUMBERS and (accepts(place, str) or accepts(place, Path)):
                node.tag = f"{TAG}str"
        return yaml.constructor.construct_document(document)
    except RecursionError:
        raise too_large from None
    except (YAMLError, ValueError, TypeError, LookupError) as error:  # as from "!!int x"
        raise AffectionError(f"{source} is not valid YAML: {error}") from None


_parsed = lru_cache(maxsize=8)(parse_yaml)  # every model of a notebook asks for its profile


def accepts(key: str, kind: type) -> bool:
    """Whether the setting under a dotted key may be a value of this type, or a list of such."""
    return any(isinstance(found, type) and issubclass(found, kind) for found in _kinds(key))


@lru_cache(maxsize=4096)
def _kinds(key: str) -> list[Any]:
    kinds: list[Any] = [Settings]
    for part in split_key(key):
        inner = [get_args(kind)[1] for kind in kinds if get_origin(kind) is dict]
        fields = [getattr(kind, "model_fields", {}).get(part) for kind in kinds]
        inner += [field.annotation for field in fields if field]
        kinds = [member for annotation in inner for member in _members(annotation)]
    return kinds


def _members(annotation: Any) -> list[Any]:
    """The types in a union or a list."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin in (None, dict):
        return [annotation]
    inner = arguments[:1] if origin is Annotated else arguments
    return [member for argument in inner for member in _members(argument)]


def split_key(key: str) -> list[str]:
    """The parts of a dotted key. The names of datasets and of models may hold dots themselves."""
    for section in ("data.images.", "data.columns.", "revisions.", "systems."):
        if key.startswith(section):
            return key.split(".", section.count("."))
    return key.split(".")


def _walk(node: Node, key: str, depth: int) -> Iterator[tuple[str, Node, int]]:
    """Every node with its dotted key, as often as aliases repeat it. Keys count as a `name`."""
    yield key, node, depth
    if isinstance(node, SequenceNode):
        for item in node.value:
            yield from _walk(item, key, depth + 1)
    elif isinstance(node, MappingNode):
        for name, value in node.value:
            yield from _walk(name, "name", depth + 1)
            part = name.value if isinstance(name.value, str) else ""
            yield from _walk(value, f"{key}.{part}".lstrip("."), depth + 1)
