"""The pages. A view gathers what its template shows, and calls a service to change anything."""
