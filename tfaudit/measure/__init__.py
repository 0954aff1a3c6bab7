"""Run a command and watch it. Only `probe` and `tune` come here."""
