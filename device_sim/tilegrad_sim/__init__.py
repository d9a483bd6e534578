"""The IPU simulator. Private: users import `tilegrad`."""
