"""Read one TensorFlow install: the facts that are the same on every machine."""
