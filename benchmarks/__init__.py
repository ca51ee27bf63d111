"""Each fast path timed beside the plain way of doing the same work. See docs/speed.md."""
