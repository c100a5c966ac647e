"""The engine runs plans on one device, in this process: loading, lanes and tuning."""
