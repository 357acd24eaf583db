"""The communicator on sockets, for ranks that met through a store. It needs no library."""
