"""Reading and writing the kinds of file that several parts share."""
