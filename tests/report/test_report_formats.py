import io
import shutil
import subprocess
from dataclasses import replace

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from affection_lib.data.tables import to_csv
from affection_lib.report.canvas import Canvas, Drawing, styled, text_width, wrap
from affection_lib.report.formats import Cell, Table, lay_out, with_best

AWKWARD = "[a|b] <i> 5% & $x_1$ \\ _y_"
TABLE = Table(
    "Title", pd.DataFrame(), ["Name", "Score"], {"Ours": [(AWKWARD, [Cell("1.0", "[0, 2]")])]}, []
)


def test_text_stays_text_in_every_form():
    assert r"| \[a\|b\] \<i\> 5% \& \$x_1\$ \\ \_y\_ | 1.0 [0, 2] |" in TABLE.markdown()
    assert "[a|b] &lt;i&gt; 5% &amp; $x_1$" in TABLE.html()
    assert (
        r"{[}a\textbar{}b{]} \textless{}i\textgreater{} 5\% \& \$x\_1\$ \textbackslash{} \_y\_ & "
        in TABLE.latex()
    )


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="pdflatex is not installed")
def test_any_text_compiles_as_latex(tmp_path):
    every = "".join(map(chr, [*range(0x250), *range(0x2000, 0x2040)])) + "快乐 радость 😀 e\u0301"
    rows = [(every[start : start + 30], [Cell(AWKWARD)]) for start in range(0, len(every), 30)]
    table = Table(
        AWKWARD, pd.DataFrame(), [AWKWARD, "快 * --"], {"\\input{x}": rows}, [every[:200], "😀"]
    )
    start = r"\documentclass{article}\usepackage{booktabs}\begin{document}"
    (tmp_path / "t.tex").write_text(f"{start}\n{table.latex()}\\end{{document}}", encoding="utf-8")
    command = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "-draftmode", "t.tex"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, timeout=60)
    assert result.returncode == 0, result.stdout[-600:]


def test_a_long_table_repeats_its_header_above_each_block_in_html():
    for rows, headers in [(2, 1), (17, 3)]:
        table = replace(TABLE, blocks=dict.fromkeys("abc", TABLE.blocks["Ours"] * rows))
        assert table.html().count("<th>Score</th>") == headers


def test_text_in_a_figure_is_never_mathematics():
    text = r"$\frac{ 5% a_b^c $"
    figure = styled(Canvas)(None, None, 0.5, layout="none")
    styled(figure.write)(0, 0, text, 7)
    assert Drawing(figure, text).pdf().startswith(b"%PDF") and figure.texts[0].get_text() == text


def test_latex_has_a_label_the_best_in_bold_and_no_number_or_command_in_its_caption():
    rows = pd.DataFrame({"row": [*"uuuddd"], "column": [*"abcabc"], "value": [1, 2, 9, 3, 4, 0]})
    rows = with_best(
        rows.assign(low=float("nan"), high=float("nan")), ["row"], [1, 1, 0, -1, -1, 0]
    )
    notes = ["It needs a parser. Run: affection fetch --spice", "Version 3.6 is fine."]
    latex = lay_out(None, "Table 2. Scores", "", rows, [], notes=notes).latex("scores")
    assert r"u & 1.0 & \textbf{2.0} & 9.0" in latex and r"d & \textbf{3.0} & 4.0 & 0.0" in latex
    assert r"\caption{Scores. It needs a parser. Version 3.6 is fine.}\label{tab:scores}" in latex


def test_csv_defuses_formulas_and_keeps_numbers():
    data = pd.DataFrame({"name": ["=1+1", "@x", "a-b"], "value": [-1.5, 526749, None]})
    read = pd.read_csv(io.StringIO(to_csv(data)))
    assert read["name"].tolist() == ["'=1+1", "'@x", "a-b"]
    assert read["value"].equals(data["value"])


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.text("aW i\n$", max_size=60), st.floats(0.2, 2))
def test_wrapping_keeps_every_character_and_fits(text, width):
    lines = wrap(text, width, 7, most=100)
    assert "".join("".join(lines).split()) == "".join(text.split())
    assert all(text_width(line, 7) <= width + 0.005 for line in lines)


def test_wrapping_breaks_at_spaces_and_marks_a_cut():
    assert wrap("one two three", text_width("one two t", 7), 7) == ["one two", "three"]
    lines = wrap("word " * 1000, 1, 7, most=3)
    assert len(lines) == 3 and lines[-1].endswith("…")
