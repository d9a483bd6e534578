"""The `tilegrad` command. Private as a package."""
