"""Routes for incidents, health and history."""
