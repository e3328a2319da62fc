"""What the commands that only look report: doctor, verify, inspect, list and status."""
