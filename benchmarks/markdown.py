"""Results as the tables of docs/speed.md."""

import numpy as np
import pandas as pd


def markdown(table: pd.DataFrame) -> str:
    """Numbers keep three significant figures, or all those before the point."""

    def cell(value: object) -> str:
        if isinstance(value, float):
            return "" if np.isnan(value) else format(value, ",.0f" if abs(value) >= 100 else ".3g")
        return f"{value:,}" if isinstance(value, int) else str(value)

    rows = [f"| {' | '.join(map(cell, row))} |" for row in [table, *table.itertuples(index=False)]]
    return "\n".join([rows[0], "|---" * table.shape[1] + "|", *rows[1:]])
