"""The ground: files, errors, progress, hardware, pretrained models and workers."""
