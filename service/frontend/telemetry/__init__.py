"""The record of each inference request, and all that reads it: counters, statistics, headers, logs and traces."""
