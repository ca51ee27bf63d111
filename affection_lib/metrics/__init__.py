"""The metrics of Table 2, one family a file. `scoring.score` runs them."""
