"""How a module is spread over the ranks. Choose one by name or object, or register your own."""

from structlit.strategies.base import Strategy
from structlit.strategies.ddp import DDPStrategy
from structlit.strategies.registry import register_strategy

__all__ = ["DDPStrategy", "Strategy", "register_strategy"]
