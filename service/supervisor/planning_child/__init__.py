"""The only process of a server that parses model files and their configuration. The supervisor starts it for a job."""
