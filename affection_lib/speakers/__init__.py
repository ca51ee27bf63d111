"""Speakers: models that explain the emotion a photo evokes."""
