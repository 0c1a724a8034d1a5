"""What the server tells its operator: logs, metrics, traces and load reports."""
