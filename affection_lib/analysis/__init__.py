"""What the paper measures on a corpus before any model is trained."""
