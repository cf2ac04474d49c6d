"""Trains a model under any plan, and changes plan without restarting.

A good reading order: `sharding` and `routing` (who holds and sends what), `interpreter` (one
step), `coordinator` (when steps and switches count), `rank` (a process), `node` (the launcher).
"""
