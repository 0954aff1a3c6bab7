"""Turn what the user named into installs."""
