"""Pure functions from Facts and Rules to verdicts, thread plans and findings."""
