"""The dashboard: views, templates, static files and the browser socket."""
