"""The processes of one node, and the files, sockets and memory that they inherit."""
