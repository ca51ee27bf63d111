"""Trained speakers outside their run: as folders, on anyone's photos, and in widgets."""
