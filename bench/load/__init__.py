"""The service under load, each case beside its limit or its peer in one run."""
