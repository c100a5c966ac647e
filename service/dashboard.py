"""The public name of the dashboard, which lives in `service.frontend.dashboard`."""

from service.frontend.dashboard import page

__all__ = ["page"]
