"""Where a result came from: commit, versions, seed, data, pretrained models and hardware."""

import platform
import re
import subprocess
import sys
from collections.abc import Mapping
from datetime import UTC, datetime
from functools import cache
from importlib import metadata
from pathlib import Path
from shutil import which
from typing import Any

STAMP = Path(__file__).parent.with_name("commit.txt")  # scripts/build_hook.py puts it in wheels
# Each reads through the installed packages' files.
packages_distributions, version = cache(metadata.packages_distributions), cache(metadata.version)


def provenance() -> dict[str, Any]:
    """What this process has computed with."""
    from affection_lib.base.hub import USED  # a wheel is built with none of its dependencies

    imported = {module.partition(".")[0] for module in list(sys.modules)}
    installed = packages_distributions()
    names = {name for module in imported for name in installed.get(module, [])}
    hardware = sys.modules.get(
        "affection_lib.base.hardware"
    )  # loaded only by stages that use torch
    return {
        "finished": datetime.now(UTC).isoformat(timespec="seconds"),
        "commit": commit(),
        "python": platform.python_version(),
        "platform": f"{platform.system()} {platform.machine()}",
        "processor": _processor(),
        "hardware": hardware.describe() if hardware else "cpu",
        "models": dict(sorted(USED.items())),
        "versions": {name: version(name) for name in sorted(names)},
    }


def publishable(made: Mapping[str, Any], seed: int, data: object) -> dict[str, Any]:
    """A provenance to hand on, with its seed and its data's digest and without local paths."""
    models = {
        Path(name).name if Path(name).is_absolute() else name: revision
        for name, revision in made["models"].items()
    }
    return {"seed": seed, "data": data, **made, "models": models}


def of_stages(records: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
    """The content of provenance.json, for a result made from these stages' records."""
    from affection_lib.base.formats import FORMATS

    stages = {
        name: publishable(record["provenance"], record["settings"]["seed"], _data(record))
        | {key: record[key] for key in ("fingerprint", "seconds")}
        for name, record in records.items()
    }
    return {"format": FORMATS["provenance"], "stages": stages}


def commit() -> str | None:
    """The library's commit, with -dirty if its code or the notebooks have been edited since."""
    checkout = Path(__file__).parents[2]
    if STAMP.exists():
        return STAMP.read_text()
    if not (which("git") and (checkout / ".git").exists()):
        return None

    def git(*arguments: str) -> str:
        command = ["git", *arguments]
        return subprocess.run(command, cwd=checkout, capture_output=True, text=True).stdout.strip()

    head = git("rev-parse", "--short=12", "--verify", "HEAD")
    edited = git("status", "--porcelain", "affection_lib", "notebooks")
    return head + "-dirty" * bool(edited) if head else None


def _data(record: Mapping[str, Any]) -> str | None:
    return record["corpus"] or record.get("own_data")


def _processor() -> str:
    """Linux names it only in this file."""
    listing = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.+)", listing.read_text() if listing.exists() else "")
    return named[1] if named else platform.processor()
