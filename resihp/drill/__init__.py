"""A rehearsal on one machine: a real job and a real server, a slow device and a dead one."""
