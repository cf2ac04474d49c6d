"""Messages to chat and paging services, through a database outbox."""
