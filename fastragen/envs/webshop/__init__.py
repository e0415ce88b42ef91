"""The task `webshop`."""

from fastragen.envs.webshop.task import WebShop

__all__ = ["WebShop"]
