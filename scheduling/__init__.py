"""Plans, proposals, approval and verification."""
