"""Tables, figures and the comparison with the paper, made from saved results alone."""
