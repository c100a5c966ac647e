"""This release's number."""

from importlib.metadata import PackageNotFoundError, version

try:
    VERSION = version("fuseline")
except PackageNotFoundError:
    VERSION = "0+uninstalled"
