"""Read the CPUs, limits and variables that a job would have."""
