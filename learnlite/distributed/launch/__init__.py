"""Finding the other ranks: launchers' variables, the rendezvous and the default process group."""
