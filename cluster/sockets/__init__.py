"""The agents' websockets."""
