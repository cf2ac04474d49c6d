"""What nodes and the server say to each other."""
