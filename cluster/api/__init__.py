"""The API for records, jobs, nodes, access and the audit log, and what every app's API shares."""
