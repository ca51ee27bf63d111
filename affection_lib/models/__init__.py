"""Image encoders, CLIP, the emotion classifiers and the listener."""
