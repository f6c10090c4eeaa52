"""`Run`: reads a script's parts into checkpoints that the daemon keeps, and restores them."""
