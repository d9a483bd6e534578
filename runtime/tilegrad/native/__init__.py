"""What is written in C++. The kernel libraries are installed here too."""
