"""What the charts and maps draw, as plain data for the elements in `static/frontend/js/figures`."""
