"""A plan for people and scripts to read: as JSON, as text, and as one self-contained web page."""

from planner.explain.data import Times, plan_json
from planner.explain.page import plan_html
from planner.explain.text import plan_text

__all__ = ["Times", "plan_html", "plan_json", "plan_text"]
