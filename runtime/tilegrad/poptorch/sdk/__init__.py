"""The SDK's modules. `tilegrad run` puts this folder on the search path."""
