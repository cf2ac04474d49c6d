"""The browser socket."""

from channels.generic.websocket import AsyncJsonWebsocketConsumer

application = AsyncJsonWebsocketConsumer.as_asgi()
