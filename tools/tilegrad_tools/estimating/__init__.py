"""What `tilegrad estimate` takes its programs from."""
