"""Routes for channels, silences and the delivery log."""
