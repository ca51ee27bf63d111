"""What a wheel or an sdist gains as it is built: the commit, and notebooks without outputs."""

import json
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class Hook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict) -> None:
        self.drafts = TemporaryDirectory()
        if version == "editable":  # it reads the checkout
            return
        sys.path.insert(0, self.root)
        from affection_lib.base.provenance import STAMP, commit

        inside = "affection_lib/" if self.target_name == "wheel" else ""
        files = {
            f"{inside}notebooks/{path.name}": without_outputs(path)
            for path in Path(self.root, "notebooks").glob("*.ipynb")
        }
        if not STAMP.exists() and (built := commit()):  # an sdist has it already
            files[f"affection_lib/{STAMP.name}"] = built
        for name, text in files.items():
            draft = Path(self.drafts.name, Path(name).name)
            draft.write_text(text, encoding="utf-8")
            build_data["force_include"][str(draft)] = name

    def finalize(self, *_: object) -> None:
        self.drafts.cleanup()


def without_outputs(path: Path) -> str:
    """A notebook that was run in the checkout may quote gated rows."""
    notebook = json.loads(path.read_text(encoding="utf-8"))
    notebook["metadata"].pop("widgets", None)
    for cell in notebook["cells"]:
        if cell["cell_type"] == "code":
            cell.update(outputs=[], execution_count=None)
    return json.dumps(notebook, indent=1, ensure_ascii=False) + "\n"
