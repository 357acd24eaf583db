"""The communicator on MPI, through mpi4py, which is imported at the first communication."""
