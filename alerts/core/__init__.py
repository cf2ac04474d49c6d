"""Pure logic: no Django, clock or network."""
