"""The launcher: it starts the ranks on each host, introduces them to MPI, and ends the job."""
