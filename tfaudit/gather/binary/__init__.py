"""Read one shared object without loading it."""
